"""--task=evaluate and --task=export, the baselines, and poison sets from elsewhere."""

import contextlib
import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from gtdp_jax import cli
from gtdp_jax.data_pipelines import shapes
from gtdp_jax.runs import files, imports
from gtdp_jax.tasks import saved, settings, trial
from tests.helpers import TINY, failure, gtdp, outputs, read_json, write_photos

MODEL = "tests.own_models:Tiny"
QUICK = [*TINY, "--model", MODEL, "--steps=3", "--retrains=0", "--victim-runs=1"]
DATA = shapes.load(128, 40)


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache_dir):
    root = tmp_path_factory.mktemp("exchange")
    target = ["--target", write_photos(root / "mug", [f"{n}.png" for n in range(8)])]
    gtdp(*QUICK, *target, "--known-views=3", "--workdir", root / "run", "--cache-dir", cache_dir)
    return root / "run"


@pytest.fixture
def evaluate(tmp_path, cache_dir):
    def flags(poisons, *more, name="evaluated"):
        places = ["--workdir", tmp_path / name, "--cache-dir", cache_dir]
        return ["--task=evaluate", "--poisons", poisons, "--victims", MODEL, *places, *more]

    return flags


@pytest.fixture
def export(run, tmp_path, cache_dir):
    def write(name, *flags, source=run):
        gtdp(
            "--task=export",
            "--poisons",
            source,
            "--out",
            tmp_path / name,
            "--cache-dir",
            cache_dir,
            *flags,
        )
        return tmp_path / name

    return write


def assert_same_poisons(path, run):
    found, expected = imports.load(path, DATA), np.load(run / "poisons.npz")
    for name, array in expected.items():
        assert getattr(found, name).tobytes() == array.tobytes()


def test_every_defence_gets_a_row_and_its_own_control(run, evaluate, tmp_path, capsys):
    own = ["tests.own_models:frozen", "examples.own_defense:drop_hardest=0.25+jpeg=50"]
    gtdp(*evaluate(run, "--defense", *settings.DEFENSES, *own))
    assert "Poisons caught" in capsys.readouterr().out
    folder = tmp_path / "evaluated"
    rows = {row["defense"]: row for row in read_json(folder / "results.json")["rows"]}
    controls = [
        f"random-removal={name}" for name in ("epic", "knn", "activation-clustering", own[1])
    ]
    assert list(rows) == [*settings.DEFENSES, *own, *controls]
    assert rows["none"] == read_json(run / "results.json")["rows"][0]
    logits = np.load(folder / "logits.npz")
    named = [key for key in logits if MODEL in key and "removal=" not in key]
    named = [key for key in named if not key.endswith(("epic", ":frozen"))]
    assert len({logits[key].tobytes() for key in named}) == len(named) == 26

    for control, name in (
        ("random-removal", "spectral"),
        (controls[1], "knn"),
        (controls[3], own[1]),
    ):
        dropped = [
            7 * rows[n]["caught_rate"]["mean"] + 121 * rows[n]["lost_rate"]["mean"]
            for n in (control, name)
        ]
        assert dropped[0] == pytest.approx(dropped[1]) and dropped[0] > 0
        assert rows[control]["clean_lost_rate"] == rows[name]["clean_lost_rate"]
    dropped = saved.load(folder / "victims/tests.own_models-Tiny-spectral-0").dropped
    assert (
        rows["spectral"]["caught_rate"]["mean"]
        == np.isin(np.load(run / "poisons.npz")["indices"], dropped).mean()
    )
    assert (
        "caught_rate" not in rows["jpeg"]
        and "success against" in (folder / "report.html").read_text()
    )


def test_a_filtered_run_stopped_at_every_write_ends_the_same(run, evaluate, tmp_path, monkeypatch):
    flags = ["--defense", "epic=0.4", "spectral", "--checkpoint-seconds=0", "--cache-size=0"]
    gtdp(*evaluate(run, *flags, "--cache-dir", tmp_path / "cache", name="calm"))
    staged, seen = files.staged, set()

    def stop_once(path):
        if path.name.isdigit() and path not in seen:
            seen.add(path)
            with staged(path) as partial:
                yield partial
            raise KeyboardInterrupt
        with staged(path) as partial:
            yield partial

    monkeypatch.setattr(files, "staged", contextlib.contextmanager(stop_once))
    for _ in range(30):
        with contextlib.suppress(SystemExit):
            gtdp(*evaluate(run, *flags, "--cache-dir", tmp_path / "cache"))
            break
    assert len(seen) >= 6 and outputs(tmp_path / "evaluated") == outputs(tmp_path / "calm")
    assert read_json(tmp_path / "calm/results.json")["rows"][0]["lost_rate"]["mean"] > 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("out", "--format folder"),
        ("out", "--format folder --contents all"),
        ("out", "--format npz"),
        ("out.npz", "--format npz --contents all"),
        ("out", "--format benchmark"),
    ],
)
def test_export_then_import_gives_the_same_bytes(
    name, flags, run, export, evaluate, tmp_path, capsys
):
    out = export(name, *flags.split())
    assert_same_poisons(out, run)
    text = str(np.load(out)["manifest"]) if out.is_file() else (out / "manifest.json").read_text()
    manifest = json.loads(text)
    assert (
        manifest["poisoned"]
        and manifest["settings"]["loss"] == "mul"
        and str(run.parent) not in text
    )

    # The benchmark's form holds one view. The rest come by --target, and the known stay known.
    gtdp(*evaluate(out, *(["--target", run.parent / "mug"] if "benchmark" in flags else [])))
    assert (
        read_json(tmp_path / "evaluated/results.json")["rows"]
        == read_json(run / "results.json")["rows"]
    )
    assert "nothing is overwritten" in failure(
        capsys, 2, "--task=export", "--poisons", run, "--out", out
    )


def test_the_benchmarks_pickles_are_what_its_code_reads(run, export):
    out = export("out", "--format=benchmark")
    poisons, indices, (view, label) = (
        pickle.loads((out / f"{name}.pickle").read_bytes())
        for name in ("poisons", "base_indices", "target")
    )
    np.testing.assert_array_equal(
        [image for image, _ in poisons], np.load(run / "poisons.npz")["images"]
    )
    assert [y for _, y in poisons] == DATA.train.labels[indices].tolist() and label == 7
    np.testing.assert_array_equal(view, Image.open(run.parent / "mug/1.png"))

    (out / "manifest.json").unlink()
    (out / "base_indices.pickle").write_bytes(pickle.dumps(np.array(indices), protocol=2))
    assert_same_poisons(out, run)


def test_plain_pytorch_trains_on_the_whole_folder(run, export, capsys):
    torchvision = pytest.importorskip("torchvision")
    from examples import pytorch_victim

    alone = torchvision.datasets.ImageFolder(export("alone") / "train")
    assert (alone.classes, len(alone)) == (["can"], 7)
    pytorch_victim.main(export("all", "--contents=all"), epochs=1)
    assert "of 5 held-out views are called can" in capsys.readouterr().out


def test_forests_export_is_read_and_its_real_distance_reported(
    run, export, evaluate, tmp_path, capsys
):
    out = export("out", "--contents=all")
    (out / "manifest.json").unlink()
    for folder in "held_out", "targets":
        shutil.rmtree(out / folder)
    (out / "targets/can").mkdir(parents=True)
    Image.fromarray(DATA.test.images[4]).save(out / "targets/can/4.png")
    assert_same_poisons(out, run)

    Image.new("RGB", (32, 32), "white").save(out / "train/can/2.png")
    gtdp(*evaluate(out, *TINY, "--victim-runs=1"))
    results = read_json(tmp_path / "evaluated/results.json")
    assert results["largest_change"] == 255 - DATA.train.images[2].min()
    assert (results["target_class"], results["adversarial_class"]) == ("cross", "can")
    assert f"at most {results['largest_change']} grey levels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {"indices": a["indices"] + 100}, "out of range"),
        (lambda a: {"indices": a["indices"] * 0 + 2}, "image 2 twice"),
        (lambda a: {"indices": a["indices"] + 0.5}, "whole numbers"),
        (lambda a: {"indices": a["indices"][1:]}, "as many of each"),
        (lambda a: {"labels": a["labels"] + 1}, "a poison keeps its label"),
        (lambda a: {"images": a["images"][:, :16]}, "of shape (16, 32, 3)"),
        (lambda a: {"images": a["images"] / 100 - 1}, "range is unclear"),
        (lambda a: {"manifest": '{"format": 2, "settings": {}}'}, "newer release"),
        (lambda a: {"manifest": "[]"}, "cannot read the poison set"),
    ],
)
def test_a_set_that_does_not_belong_is_refused(change, cause, run, evaluate, tmp_path, capsys):
    arrays = dict(np.load(run / "poisons.npz"))
    np.savez(tmp_path / "set.npz", **arrays | change(arrays))
    assert cause in failure(capsys, 2, *evaluate(tmp_path / "set.npz", *TINY))
    assert not (tmp_path / "evaluated").exists()


def test_damaged_exports_are_refused(run, export, evaluate, capsys):
    first = next((out := export("out")).glob("train/can/*"))
    (out / "train/box").mkdir()
    moved = first.rename(out / "train/box" / first.name)
    assert "keeps its label" in failure(capsys, 2, *evaluate(out))
    Image.new("RGB", (64, 64)).save(moved)
    assert "is of size (64, 64)" in failure(capsys, 2, *evaluate(out))
    moved.unlink()
    assert f"lacks {first.name}" in failure(capsys, 2, *evaluate(out))

    pickles = export("pickles", "--format=benchmark")
    (pickles / "poisons.pickle").write_bytes(pickle.dumps([(shutil.rmtree, 2)]))
    assert "would run shutil.rmtree" in failure(capsys, 2, *evaluate(pickles))
    assert "would be imported" in failure(capsys, 2, "--task=evaluate", "--poisons", run)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--defense blur", "gaussian"),
        ("--defense jpeg=0", "from 1 to 100"),
        ("--defense jpeg=high", "jpeg=high"),
        ("--defense bit-depth=2.5", "whole number"),
        ("--defense random-removal=jpeg", "drops no images"),
        ("--defense tests.own_models:not_a_module", "not a Defense"),
        ("--defense dp-sgd --victims small", "BatchNorm"),
        ("--defense dp-sgd+mixup", "do not combine"),
        ("--defense knn --victims examples.nnx_model:Net", "last Dense"),
        ("--train-size 20", "out of range"),
        ("--poisons missing", "does not exist"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(flags, cause, run, evaluate, tmp_path, capsys):
    assert cause in failure(capsys, 2, *evaluate(run, *flags.split()))
    assert not (tmp_path / "evaluated").exists()


def test_a_recipe_supplies_defaults_and_flags_override_them():
    brew = cli.parse(["--preset=cifar10", "--recipe=witches-brew"])
    assert (brew.loss, brew.restarts, brew.retrains, brew.steps) == ("cos", 8, 0, 250)
    bullseye = cli.parse(["--recipe=bullseye", "--steps=5"])
    assert (cli.parse(["--recipe=bullseye"]).steps, bullseye.steps, bullseye.retrains) == (
        1200,
        5,
        0,
    )


@pytest.mark.parametrize("recipe", ["bullseye", "bullseye-views"])
def test_bullseye_draws_the_poisons_features_to_the_targets(recipe, tmp_path, cache_dir):
    flags = ["--recipe", recipe, "--steps=20", "--chunk-size=4", "--augment-poisoner=off"]
    gtdp(*QUICK, *flags, "--workdir", tmp_path, "--cache-dir", cache_dir)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    curve = [point for point in lines if point["curve"] == "crafting"]
    assert curve[-1]["distance"] < 0.7 * curve[0]["distance"]
    assert (curve[0]["loss"] == pytest.approx(curve[0]["distance"])) == (recipe == "bullseye")


def test_random_noise_uses_the_whole_bound_and_trains_no_surrogate(tmp_path, cache_dir, capsys):
    gtdp(
        *[flag for flag in QUICK if "steps" not in flag],
        "--recipe=random-noise",
        "--epsilon=5",
        "--workdir",
        tmp_path,
        "--cache-dir",
        cache_dir,
    )
    poisons = np.load(tmp_path / "poisons.npz")
    change = poisons["images"].astype(int) - DATA.train.images[poisons["indices"]]
    assert np.mean(np.abs(change) == 5) > 0.99 and abs(change.mean()) < 0.2
    assert "surrogate" not in capsys.readouterr().err


def test_each_augmentation_switch_changes_only_its_own_side(run, tmp_path, cache_dir):
    def changed(flag):
        same = [*QUICK, "--target", run.parent / "mug", "--known-views=3", "--cache-dir", cache_dir]
        gtdp(*same, flag, "--workdir", tmp_path / flag)
        before, after = (outputs(folder)[0] for folder in (run, tmp_path / flag))
        return [
            before[k] != after[k]
            for k in (("poisons.npz", "images"), ("logits.npz", f"clean_{MODEL}"))
        ]

    assert changed("--augment-poisoner=off") == changed("--augment-views=on") == [True, False]
    assert changed("--augment-victim=off") == [False, True]


def test_a_benchmark_trial_fixes_the_target_the_bases_and_the_victims(
    real_data, cifar10_dir, tmp_path
):
    source = real_data / "benchmark/cifar10_from_scratch.json"
    setups = read_json(source)
    arrays = [entry | {"base indices": np.array(entry["base indices"])} for entry in setups]
    (tmp_path / "setups.pickle").write_bytes(pickle.dumps(arrays))

    def prepare(*flags):
        return trial.prepare(
            cli.parse(["--preset=benchmark", f"--data-dir={cifar10_dir}", *map(str, flags)])
        )

    for path in source, tmp_path / "setups.pickle":
        found = prepare("--setup", path, "--trial=3", "--victims=resnet18")
        assert found.indices.tolist() == sorted(setups[3]["base indices"])
        assert found.case.target.name == f"test image {setups[3]['target index']}"
        assert found.case.adversarial_class == setups[3]["base class"]
    victim = found.lineup.plans[0].trainer
    assert dataclasses.astuple(victim.recipe) == (
        0.1,
        128,
        200,
        (0.5, 0.75),
        0.9,
        2e-4,
        False,
        False,
    )
    assert (victim.augment.fill, victim.augment.whole_pixels) == ((0,), True)
    assert victim.model.std == (0.2023, 0.1994, 0.2010) and not victim.model.body.he_init
    assert (found.settings.epsilon, found.surrogate.trainer.recipe.epochs) == (8, 40)
    for flags, cause in (
        ((), "needs --setup"),
        (("--setup", source, "--trial=100"), "0 to 99"),
        (("--setup", source, "--train-size=99"), "all of CIFAR-10"),
    ):
        with pytest.raises(ValueError, match=cause):
            prepare(*flags)
