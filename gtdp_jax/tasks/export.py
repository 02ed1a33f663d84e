"""--task=export: a poison set in a form that other tools read."""

from gtdp_jax.errors import InputError
from gtdp_jax.runs import exports, files, manifests
from gtdp_jax.tasks import setup
from gtdp_jax.tasks.evaluate import read_case, read_poisons
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import ExportSettings


def run(settings: ExportSettings) -> None:
    out, whole = setup.new_output(settings.out), settings.contents == "all"
    if whole and settings.format == "benchmark":
        raise InputError("the benchmark's pickles hold the poisons alone. Leave out --contents.")
    dataset, poisons = read_poisons(settings)
    if whole and settings.format == "npz" and dataset.streamed:
        raise InputError(
            f"{dataset.name} is streamed, so it does not fit in one array. Give --format folder."
        )
    has_views = poisons.target or settings.target or settings.dataset == "shapes"
    # A set's own views go out as they came in, unless a flag asks for something else.
    asked = {"target", "target_class", "known_views", "known_layout", "known_at", "known_files"}
    as_they_are = poisons.target and poisons.target.label and not asked & set(settings.chosen)
    if as_they_are and poisons.settings:
        for name in sorted({"seed", *["test_size"] * (not whole)} & set(settings.chosen)):
            raise InputError(
                f"{flag_name(name)} would change nothing: the set has its own views. Leave it out."
            )
    if (has_views or settings.format == "benchmark") and not as_they_are:
        case = read_case(settings, dataset, poisons)
        poisons = poisons.aimed_at(case.target, case.known, dataset.classes[case.target_class])

    with files.staged_among_others(out) as place:
        if settings.format == "folder":
            exports.to_folder(place, poisons, dataset, whole)
        elif settings.format == "benchmark":
            exports.to_benchmark(place, poisons, dataset)
        elif out.suffix.lower() == ".npz":
            exports.to_npz(place, poisons, dataset, whole)
        else:
            exports.to_npz(place / "poisons.npz", poisons, dataset, whole)
            files.write_json(place / manifests.NAME, poisons.manifest(dataset))
    views = (
        1 if settings.format == "benchmark" else len(poisons.target.names) if poisons.target else 0
    )
    what = f"All of {dataset.name} with its" if whole else "The"
    count = len(poisons.indices)
    print(f"{what} {count:,} poisons, and {views} of the target's views: {settings.out}")
