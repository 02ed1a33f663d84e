"""Damaged files are made again or named, and nobody else's files are touched."""

import resource
import subprocess
import sys

import pytest

from gtdp_jax.runs import checkpoints
from gtdp_jax.tasks import weights
from tests.helpers import failure, gtdp, outputs, read_json, small_attack


@pytest.fixture
def attack(tmp_path, cache_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return small_attack(tmp_path, cache_dir)


def truncate(*files):
    assert files
    for file in files:
        if file.is_file():
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 - 1])


def test_a_finished_runs_damaged_files_are_made_again(attack, tmp_path, capsys):
    run, flags = tmp_path / "run", [*attack, "--workdir=run"]
    gtdp(*flags)
    whole, page = outputs(run), (run / "report.html").read_bytes()
    for name in "results.json metrics.jsonl poisons.npz logits.npz target.npz report.html".split():  # noqa: SIM905
        truncate(run / name)
        gtdp(*flags)
        assert outputs(run) == whole and (run / "report.html").read_bytes() == page, name
    capsys.readouterr()
    (run / "report.html").unlink()
    gtdp(*flags, "--cache-dir=empty")
    assert (run / "report.html").read_bytes() == page and "done in" not in capsys.readouterr().err

    truncate(run / "poisons.npz")
    assert "poisons.npz" in failure(capsys, 2, "--task=export", "--poisons=run", "--out=out")
    truncate(run / "config.json")
    assert "config.json is damaged" in failure(capsys, 2, *flags)


@pytest.mark.versions
def test_damaged_checkpoints_and_cache_entries_are_trained_again(attack, tmp_path, monkeypatch):
    gtdp(*attack, "--workdir=calm")
    entries = tmp_path / "cache/models"
    truncate(*entries.glob("*/variables/**/*"), *tmp_path.glob("calm/victims/*/classifier.json"))
    flags, save = [*attack, "--checkpoint-seconds=0", "--workdir=run"], checkpoints.Series.save

    def stop(series, *arguments):
        save(series, *arguments)
        if arguments[0] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpoints.Series, "save", stop)
        gtdp(*flags)
    truncate(*tmp_path.glob("run/checkpoints/*/2/**/*"), tmp_path / "run/checkpoints/seconds.json")
    gtdp(*flags)
    assert outputs(tmp_path / "run") == outputs(tmp_path / "calm")


def test_damage_does_not_block_a_grid(attack, tmp_path):
    (tmp_path / "grid.toml").write_text("[grid]\nepsilon = [4, 8]")
    flags = ["--task=reproduce", "--experiment=grid.toml", *attack, "--workdir=grid"]
    gtdp(*flags)
    whole, (first, second) = read_json(tmp_path / "grid/grid.json"), tmp_path.glob("grid/trials/*")
    truncate(first / "results.json", second / "config.json", tmp_path / "grid/grid.json")
    gtdp(*flags, "--summary-only")
    gtdp(*flags)
    assert read_json(tmp_path / "grid/grid.json")["rows"] == whole["rows"]


@pytest.mark.parametrize(("out", "form"), [("mine", "folder"), ("mine.NPZ", "npz")])
def test_an_export_leaves_its_neighbours_alone(out, form, attack, tmp_path):
    gtdp(*attack, "--workdir=run")
    (tmp_path / f"here/{out}.partial").mkdir(parents=True)
    (tmp_path / f"here/{out}.partial/thesis.txt").write_text("mine")
    gtdp(
        "--task=export",
        "--poisons=run",
        "--format",
        form,
        "--out",
        f"here/{out}",
        "--cache-dir=cache",
    )
    assert (tmp_path / f"here/{out}.partial/thesis.txt").read_text() == "mine"
    assert sorted(path.name for path in (tmp_path / "here").iterdir()) == [out, f"{out}.partial"]
    assert (tmp_path / "here" / out).is_file() == (form == "npz")


@pytest.mark.parametrize("flag", ["--weights", "--victim-weights"])
def test_a_mistyped_path_is_not_sent_to_hugging_face(flag, attack, capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(weights, "_download", lambda name: asked.append(name) or "nothing")
    assert "run/clean does not exist" in failure(capsys, 2, *attack, flag, "run/clean")
    for name in "hf:someone/net", "timm/resnet18.a1_in1k":
        failure(capsys, 2, *attack, flag, name)
    assert asked == ["someone/net", "timm/resnet18.a1_in1k"]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "status"), [(2560, 2), (64, 1)])
def test_running_out_of_memory_is_one_line(size, status, tmp_path):
    flags = ["--task=train", "--image-size=1000", f"--train-size={size}", "--test-size=10"]
    finished = subprocess.run(
        [sys.executable, "run.py", *flags, "--workdir", tmp_path, "--cache-dir", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2),
        capture_output=True,
        text=True,
    )
    assert finished.returncode == status and "Traceback" not in finished.stderr
    assert "Lower --image-size" in finished.stderr.splitlines()[-1]
