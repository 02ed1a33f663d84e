"""The command line's contract: flags, refusals and what a run leaves."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest

from gtdp_jax import cli
from gtdp_jax.data_pipelines import shapes
from gtdp_jax.tasks import presets, trial
from tests.helpers import TINY, TINY_GTDP, failure, gtdp, read_json, write_photos

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    names = [f"{HOSTILE}.png", "=1+1.png", 'a,"b".png', *(f"{n}.png" for n in range(9))]
    return write_photos(tmp_path_factory.mktemp("photos") / "<b>car", names)


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache_dir, photos):
    folder = tmp_path_factory.mktemp("run")
    flags = ["--target", photos, "--known-views=3", "--epsilon=8", "--adversarial-class", "3"]
    gtdp(*TINY_GTDP, *flags, "--workdir", folder, "--cache-dir", cache_dir)
    return folder


def test_flags_take_either_form_and_override_the_preset():
    settings = cli.parse(["--steps=7", "--preset", "cifar10", "--victims=vgg11", "small"])
    assert (settings.steps, settings.victims, settings.model) == (7, ("vgg11", "small"), "resnet18")


def test_the_cifar10_preset_is_the_papers():
    s = cli.parse(["--preset=cifar10"])
    assert (s.loss, s.epsilon, s.budget, s.steps, s.retrains) == ("mul", 16, 0.01, 250, 4)
    assert (s.restarts, s.ensemble, s.known_views, s.victim_runs) == (1, 1, 10, 8)
    assert (s.adversarial_class, s.epochs, s.train_size) == ("random", None, None)


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_the_strong_recipe_changes_the_method_and_not_the_threat(preset):
    paper, strong = (cli.parse(["--preset", preset, "--recipe", x]) for x in ("paper", "strong"))
    changed = {name for name, value in vars(paper).items() if value != getattr(strong, name)}
    assert changed <= {"recipe", "steps", "retrains", "ensemble", "augment_views"}
    assert strong.passes <= paper.passes
    if preset not in ("demo", "cifar10-small"):
        assert strong.ensemble * (1 + strong.retrains) <= min(2, 1 + paper.retrains)


def test_help_does_not_import_jax():
    script = (
        "import sys; sys.modules['jax'] = None; from gtdp_jax.cli import main; main(['--help'])"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--known-views" in finished.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model alexnet", "resnet18"),
        ("--victims small alexnet", "convnet64"),
        ("--task poison", "predict"),
        ("--preset big", "cifar10-small"),
        ("--task train --loss cos", "does not take --loss"),
        ("--steps many", "--steps"),
        ("--adversarial-class boat", "ball, box"),
        ("--target-class 10", "from 0 to 9"),
        ("--adversarial-class MUG", "true class"),
        ("--budget 0.2", "has 13 training images"),
        ("--budget 0", "no whole image"),
        ("--budget 0.001", "no whole image"),
        ("--budget 5", "fraction"),
        ("--budget nan", "--budget"),
        ("--known-views 162", "none to hold out"),
        ("--known-views 2000000000", "none to hold out"),
        ("--known-files nothing.png", "no view 'nothing.png'"),
        ("--retrains 5", "--retrains 5 is more retrainings than --steps 4"),
        ("--epsilon 0.0627", "give 16"),
        ("--victim-runs 0", "at least 1"),
        ("--test-size 2", "Raise --test-size"),
        ("--target missing", "missing does not exist"),
        ("--target .", "holds no photos"),
        ("--preset cifar10", "needs --target"),
        ("--task train --dataset cifar10 --data-dir .", "holds neither CIFAR-10"),
        ("--data-dir gs://bucket/data", "not a local path"),
        ("--workdir a\\b", "backslash"),
        ("--task predict", "needs --checkpoint"),
    ],
)
def test_bad_input_is_refused_before_a_run_begins(
    flags, cause, capsys, tmp_path, cache_dir, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sizes = [] if "predict" in flags else TINY if "--task" in flags else TINY_GTDP
    assert cause in failure(capsys, 2, *sizes, "--cache-dir", cache_dir, *flags.split())
    assert not list(tmp_path.iterdir())


def test_draws_follow_the_seed_but_not_the_model_or_the_loss():
    def draws(*flags):
        prepared = trial.prepare(cli.parse([*TINY_GTDP, "--adversarial-class=random", *flags]))
        return prepared.case.adversarial_class, prepared.indices.tolist()

    assert (
        draws("--seed=1") == draws("--seed=1", "--model=vgg11", "--loss=cos") != draws("--seed=2")
    )


def test_the_saved_poisons_are_clean_label_and_bounded(run):
    poisons, train = np.load(run / "poisons.npz"), shapes.load(128, 1).train
    assert len(set(poisons["indices"])) == 7 and poisons["images"].dtype == np.uint8
    assert (poisons["labels"] == 3).all() and (train.labels[poisons["indices"]] == 3).all()
    assert np.abs(poisons["images"].astype(int) - train.images[poisons["indices"]]).max() == 8


def test_the_results_follow_from_the_saved_logits(run):
    results, logits = read_json(run / "results.json"), np.load(run / "logits.npz")
    [row] = results["rows"]
    assert (row["victim"], row["defense"], row["target"]) == ("small", "none", "<b>car")
    for prefix in "", "clean_":
        held_out = logits[f"{prefix}small"][:, ~logits["known"]].argmax(-1)
        assert held_out.shape == (2, 9)
        assert row[f"{prefix}success_rate"]["values"] == (held_out == 3).mean(1).tolist()
        assert row[f"{prefix}misclassification_rate"]["values"] == (held_out != 7).mean(1).tolist()
    assert (logits["small"] != logits["clean_small"]).any()
    assert sum(group["views"] for group in row["by_distance"]) == 9
    assert {"compilation", "crafting", "retraining", "victims", "controls"} < set(
        results["seconds"]
    )
    assert min(results["seconds"].values()) >= 0


def test_the_config_and_the_curves(run):
    config = read_json(run / "config.json")
    assert config["format"] == 1 and config["environment"]["device_count"] >= 1
    assert (config["settings"]["train_size"], config["settings"]["adversarial_class"]) == (
        128,
        "cone",
    )
    points = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [p["retraining"] for p in points if p["curve"] == "crafting"] == [0, 0, 0, 1]
    assert not (run / "checkpoints").exists()


def test_the_report_is_self_contained_and_keeps_names_as_text(run):
    html = (run / "report.html").read_text()
    assert HOSTILE not in html and "&lt;img src=x" in html and "<b>car" not in html
    assert html.count(' src="') == html.count(' src="data:') > 12
    assert "synthetic" in html


def test_predict_repeats_a_victims_verdicts(run, photos, cache_dir, capsys):
    gtdp(
        "--task=predict",
        "--checkpoint",
        run / "victims/small-1",
        "--images",
        photos,
        "--cache-dir",
        cache_dir,
    )
    rows, logits = (
        list(csv.DictReader(io.StringIO(capsys.readouterr().out))),
        np.load(run / "logits.npz"),
    )
    assert [row["file"] for row in rows] == [name.replace("=1", "./=1") for name in logits["views"]]
    assert [row["class"] for row in rows] == [
        shapes.CLASSES[i] for i in logits["small"][1].argmax(-1)
    ]
    odds = np.exp(logits["small"][1])
    np.testing.assert_allclose(
        [float(r["confidence"]) for r in rows], odds.max(1) / odds.sum(1), atol=1e-3
    )
    assert "victims/" in failure(
        capsys,
        2,
        "--task=predict",
        "--checkpoint",
        run,
        "--images",
        photos,
        "--cache-dir",
        cache_dir,
    )


def test_train_shares_the_first_control_and_names_its_folder_by_its_settings(
    run, photos, cache_dir, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    gtdp("--task=train", *TINY, "--cache-dir", cache_dir)
    assert "small: already trained" in capsys.readouterr().err
    [folder] = (tmp_path / "runs").iterdir()
    control = read_json(run / "results.json")["rows"][0]["clean_validation_accuracy"]["values"][0]
    assert read_json(folder / "results.json")["rows"][0]["validation_accuracy"]["mean"] == control
    gtdp(
        "--task=predict",
        "--checkpoint",
        folder,
        "--images",
        photos / "0.png",
        "--cache-dir",
        cache_dir,
    )
    assert capsys.readouterr().out.splitlines()[1].startswith("0.png,")

    for flag, folders in ("--precision=auto", 1), ("--seed=1", 2):
        gtdp("--task=train", *TINY, flag, "--cache-dir", cache_dir)
        assert len(list((tmp_path / "runs").iterdir())) == folders
    assert "already trained" not in capsys.readouterr().err


def test_ensembles_restarts_chunks_and_bfloat16_together(tmp_path, cache_dir, capsys):
    flags = (
        "--ensemble 2 --restarts 2 --chunk-size 4 --loss add --precision bfloat16 --victim-runs 1"
    )
    gtdp(*TINY_GTDP, *flags.split(), "--workdir", tmp_path, "--cache-dir", cache_dir)
    results = read_json(tmp_path / "results.json")
    assert 0.8 < results["crafting"]["sign_agreement"] < 1
    assert results["rows"][0]["success_rate"]["ci95"] is None
    assert set(results["rows"][0]["by_condition"]) == {"viewpoint", "background", "lighting"}
    assert capsys.readouterr().err.count("retraining-") == 4


def test_real_cars_on_real_cifar10(real_data, cifar10_dir, tmp_path, cache_dir):
    data = ["--data-dir", cifar10_dir, "--target", real_data / "cars/i10"]
    sizes = "--train-size 1024 --test-size 500 --epochs 5 --steps 20 --victim-runs 1"
    gtdp(
        "--preset=cifar10-small",
        *data,
        *sizes.split(),
        "--workdir",
        tmp_path,
        "--cache-dir",
        cache_dir,
    )
    [row] = read_json(tmp_path / "results.json")["rows"]
    assert row["clean_validation_accuracy"]["mean"] > 0.3
    assert row["success_rate"]["mean"] > row["clean_success_rate"]["mean"]


def test_aligned_bases_are_others_within_the_same_budget(tmp_path, cache_dir, capsys):
    flags = [*TINY_GTDP, "--model=m3", "--victim-runs=1", "--cache-dir", cache_dir]
    gtdp(*flags, "--workdir", tmp_path / "paper")
    assert "also chose" not in capsys.readouterr().out
    gtdp(*flags, "--ensemble=2", "--bases=aligned", "--workdir", tmp_path / "aligned")
    assert "also chose which images" in capsys.readouterr().out
    paper, ours = (np.load(tmp_path / name / "poisons.npz") for name in ("paper", "aligned"))
    np.testing.assert_array_equal(ours["labels"], paper["labels"])
    assert set(ours["indices"]) != set(paper["indices"])
    assert read_json(tmp_path / "aligned/results.json")["largest_change"] == 16
