"""Run folders, exports, models and grids that release 0.3.0 wrote still open."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import failure, gtdp, read_json, relative_error

DATA = "--dataset set.npz --model old_net:Net --epochs 2 --batch-size 16"
ATTACK = f"{DATA} --target views.npz --target-class 0 --known-views 2 --steps 2 --retrains 0"
ATTACK += " --victim-runs 2"


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Gives a command's flags, in a folder of that release's files."""
    shutil.unpack_archive(
        Path(__file__).parent / "data/release_0.3.0.tar.gz", tmp_path, filter="data"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda words: [*words.split(), "--cache-dir=cache"]
    sys.modules.pop("old_net", None)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.versions
def test_a_finished_run_is_told_again_with_margins_and_left_as_it_was(old, capsys):
    before = contents("attack")
    gtdp(*old(f"{ATTACK} --workdir attack"))
    logits = np.load("attack/logits.npz")
    held_out = logits["old_net:Net"][:, ~logits["known"]]
    assert (
        f"{(held_out[..., 1] - held_out[..., 0]).mean():+.1f} (control" in capsys.readouterr().out
    )
    assert {k: v for k, v in contents("attack").items() if k.name != ".lock"} == before
    assert "seed 0, not 1" in failure(capsys, 2, *old(f"{ATTACK} --workdir attack --seed 1"))

    Path("attack/report.html").unlink()
    gtdp(*old(f"{ATTACK} --workdir attack"))
    assert "Margin" in Path("attack/report.html").read_text()
    Path("old_net.py").write_text(Path("old_net.py").read_text().replace("tanh", "relu"))
    del sys.modules["old_net"]
    assert "models_digest" in failure(capsys, 2, *old(f"{ATTACK} --workdir attack"))


def test_a_stopped_run_goes_on_to_the_same_end_and_its_checkpoint_is_shared_with_none(old, capsys):
    gtdp(*old(f"{ATTACK} --workdir stopped"))
    progress = capsys.readouterr().err
    assert "Net-0: already trained" in progress and "Net-1: resuming at step 2" in progress
    ours, theirs = (dict(np.load(f"{name}/logits.npz")) for name in ("stopped", "attack"))
    for name in "old_net:Net", "clean_old_net:Net":
        assert relative_error(ours[name], theirs[name]) < 1e-4
    assert read_json(Path("stopped/victims/old_net-Net-1/classifier.json"))["key"] is None


@pytest.mark.parametrize("poisons", ["attack", "export.npz"])
def test_a_poison_set_is_evaluated_as_it_was_made(poisons, old):
    flags = f"--task evaluate --poisons {poisons} --data-dir set.npz --victims old_net:Net"
    gtdp(*old(f"{flags} --workdir again"))
    ours, theirs = (np.load(f"{name}/logits.npz")["old_net:Net"] for name in ("again", "attack"))
    assert relative_error(ours, theirs) < 1e-4


def test_a_saved_model_predicts(old, capsys):
    gtdp(*old("--task predict --checkpoint clean --images views.npz --model old_net:Net"))
    verdicts = [int(line.split(",")[1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert verdicts == np.load("attack/logits.npz")["clean_old_net:Net"][0].argmax(-1).tolist()
    gtdp(*old(f"--task train {DATA} --workdir clean"))
    assert "done in" not in capsys.readouterr().err


def test_a_grids_trials_are_found(old):
    flags = f"--task reproduce --experiment grid.toml {ATTACK.replace('runs 2', 'runs 1')}"
    gtdp(*old(f"{flags} --workdir grid --summary-only"))
    rows = read_json(Path("grid/grid.json"))["rows"]
    assert [row["n"] for row in rows] == [2, 2] and all(row["margin"] for row in rows)
