"""--task=perturb: a saved generator's perturbation of each photo, saved without loss."""

import collections
from pathlib import Path

from gtdp_jax.data_pipelines import layouts, photos
from gtdp_jax.errors import InputError
from gtdp_jax.evasion import metrics
from gtdp_jax.runs import files
from gtdp_jax.tasks import generators, setup, sources
from gtdp_jax.tasks.settings import PerturbSettings


def run(settings: PerturbSettings) -> None:
    if settings.checkpoint is None or (source := settings.images) is None:
        raise InputError("--task=perturb needs --checkpoint, --images and --out.")
    out = setup.new_output(settings.out)
    generator = generators.load_generator(settings.checkpoint)
    classes, shape = generator.blueprint.classes, generator.blueprint.image_shape
    target = sources.class_number("--adversarial-class", settings.adversarial_class, classes)
    _check_sizes(source, shape, settings.image_size)

    names, images = sources.images(settings, source, shape)
    perturbed = generator.perturb(images, target)
    with files.staged_among_others(out) as folder:
        if source.suffix.lower() == ".npz":
            files.write_arrays(folder / source.name, images=perturbed)
        else:
            photos.write_all([Path(folder, name) for name in _png_names(names)], perturbed)
    score = float(metrics.fidelity_score(images, perturbed))
    print(
        f'Images steered to "{classes[target]}": {len(images):,}, at a fidelity score of '
        f"{score:.2f}, in {settings.out}"
    )


def _check_sizes(source: Path, shape: tuple[int, ...], side: int | None) -> None:
    """Scaling a perturbed image back up would not give the photo, so it is never implied."""
    sizes = {f"--image-size {side}": (side, side)} if side else layouts.sizes(source)
    for name, size in sizes.items():
        if size != shape[:2]:
            remedy = f", or add --image-size {shape[0]}" if shape[0] == shape[1] else ""
            raise InputError(
                f"the generator is for images {shape[1]} wide and {shape[0]} high, and {name} is "
                f"{size[1]} by {size[0]}. Crop and scale the images{remedy}."
            )


def _png_names(names: tuple[str, ...]) -> list[str]:
    """a.jpg becomes a.png, unless there would be two of those: then every name is kept whole."""
    short = [str(Path(name).with_suffix(".png")) for name in names]
    clash = max(collections.Counter(map(str.casefold, short)).values()) > 1
    return [f"{name}.png" for name in names] if clash else short
