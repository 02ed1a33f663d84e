"""Grids of trials, and the papers' experiments."""

import csv
import json

import jax
import numpy as np
import pytest

from gtdp_jax import cli, models
from gtdp_jax.data_pipelines import shapes
from gtdp_jax.report import findings, tables
from gtdp_jax.tasks import costs, experiments, grid, reproduce
from tests.helpers import failure, gtdp, read_json, write_photos

NAMES = list(experiments.built_in())
TINY = ["--preset=demo", "--train-size=128", "--test-size=40", "--epochs=1", "--model=m3"]
SOME = "[flags]\nsteps = 3"
POISONING = [*TINY, "--steps=4", "--retrains=1", "--victim-runs=1"]


def setup_for(experiment):
    return {"setup": ("unread",)} if experiment.seed_flag else {}


def outcome(seed, target, success, error=None, **labels):
    rows = [{"victim": "m", "defense": "none", "target": target, "success_rate": {"mean": success}}]
    results = None if success is None else {"rows": rows, "synthetic": False, "notes": []}
    return findings.Outcome("trial", {"seed": str(seed), **labels}, results, [], error)


def test_differences_are_over_the_seeds_that_both_finished_and_the_missing_stay_in_sight():
    outcomes = [outcome(n, f"car {n}", rate, loss="cos") for n, rate in enumerate([0.1, 0.5, 0.9])]
    outcomes += [outcome(n, f"car {n}", r, loss="mul") for n, r in enumerate([0.2, 0.7, None])]
    outcomes += [outcome(0, "", None, "it broke", loss="ed")]
    published = [{"loss": "mul", "success_rate": "90.13"}]
    cos, mul, ed = findings.tabulate(outcomes, ["loss"], (), ["loss"], "", published).rows
    assert [(row.finished, row.planned) for row in (cos, mul, ed)] == [(3, 3), (2, 3), (0, 1)]
    assert (mul.difference.mean, mul.difference.n) == (pytest.approx(15), 2)
    assert (cos.published, mul.published) == ({}, {"success_rate": 90.13})


@pytest.mark.parametrize("name", NAMES)
def test_each_published_figure_belongs_to_one_cell(name):
    experiment = experiments.load(name)
    cells = grid.cells(experiment, setup_for(experiment))
    assert len(cells) == len(experiment.cells)
    for figure in experiment.figures:
        flags = {k: v for k, v in figure.items() if k in cells[0].labels and k != "defense"}
        [cell] = [cell for cell in cells if flags.items() <= cell.labels.items()]
        assert figure.get("victim") in (None, *cell.settings.victims)
        assert "defense" not in figure or figure["defense"] in cell.settings.defense


def test_shards_share_out_every_trial_once():
    every = grid.trials(experiments.load("table1"), {}, 10)
    assert len(every) == 160
    assert [trial for n in range(7) for trial in grid.shard(every, f"{n}/7")] == every


def test_only_the_papers_settings_objects_and_seeds_count_as_its_size():
    experiment = experiments.load("figure7")

    def standing(*flags, target="tripod_seq_03", seeds=10):
        outcomes = [outcome(seed, target, 0.5) for seed in range(seeds)]
        return reproduce._standing(experiment, grid.given(flags), outcomes)

    assert standing("--target", "cars", "--epsilon", "16") == "Run at the paper's size."
    assert "(--epochs 3)" in standing("--target", "cars", "--epochs", "3")
    assert "stand-ins" in standing(target="volvo")
    assert "2 of its 10 seeds" in standing(seeds=2)


def test_the_list_gives_each_experiments_cost(capsys, cache_dir):
    gtdp("--task=reproduce", "--cache-dir", cache_dir)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:-2]] == NAMES
    assert costs.of([cli.parse(["--preset=cifar10"])]).trainings == 5 + 8 + 8

    model, image = models.Classifier(models.ResNet18()), np.zeros((1, 32, 32, 3), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), image)
    direct = jax.jit(model.clone(dtype="bfloat16").apply).lower(variables, image)  # No Winograd.
    assert direct.cost_analysis()["flops"] / 1e9 == pytest.approx(costs.GIGAFLOP["resnet18"], 0.05)


@pytest.mark.slow
def test_a_users_grid_shards_resumes_and_reports_its_failure(tmp_path, cache_dir, capsys):
    hostile = "=1+1 <b>&_%|"
    cars = [write_photos(tmp_path / n, ["a.png", "b.png"], len(n)) for n in (hostile, "other")]
    file, folder = tmp_path / "mine.toml", tmp_path / "out"
    lines = [f'title = "{hostile}"', "seeds = 2", 'compare = "epsilon"', 'by = ["epsilon"]']
    lines += ["[flags]", "known-views = 1", "[grid]", "epsilon = [4, 16]"]
    lines += [f"target = {json.dumps([*map(str, cars), str(tmp_path / 'later')])}"]
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = ["--task=reproduce", "--experiment", file, *POISONING, "--retrains=0"]
    flags += ["--workdir", folder, "--cache-dir", cache_dir]

    assert "2 of 6 trials failed" in failure(capsys, 1, *flags, "--shard=0/2")
    gtdp(*flags, "--summary-only")
    assert "Of 12 trials, 2 failed and 6 have not finished" in capsys.readouterr().out
    assert "2 of 6" in (folder / "mine.md").read_text()
    assert "later does not exist" in (folder / "mine.html").read_text()

    write_photos(tmp_path / "later", ["a.png", "b.png"])
    first = {path: path.stat().st_mtime_ns for path in folder.glob("trials/*/results.json")}
    gtdp(*flags)
    assert "control-m3-0: already trained" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in first} == first
    rows = list(csv.DictReader((folder / "mine.csv").read_text().splitlines()))
    assert [(row["n"], row["objects"], row["pairs"]) for row in rows] == [
        ("6", "3", p) for p in "06"
    ]
    runs = [read_json(path)["rows"][0] for path in folder.glob("trials/*/results.json")]
    accuracy = np.mean([row["validation_accuracy"]["mean"] for row in runs])
    assert np.mean([float(r["validation_accuracy"]) for r in rows]) == pytest.approx(100 * accuracy)
    assert all("<b>" not in (folder / f"mine.{kind}").read_text() for kind in ("html", "md", "tex"))


def test_users_text_stays_text():
    lines = [["a"], [r"[\input{x}] 5% a_b | *c*"]]
    escaped = r"{[}\textbackslash{}input\{x\}] 5\% a\_b \textbar{} {*}c{*} \\"
    assert escaped in tables.latex("t", lines, []).splitlines()
    assert r"| \[\\input{x}\] 5% a_b \| \*c\* |" in tables.markdown("t", lines, []).splitlines()
    assert tables.inert("=1+1") == "'=1+1"


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("loss = 'cos'", [], "flags go under"),
        ("[grid]\nloss = ['cos', 'nope']", [], "--loss"),
        ("[grid]\nloss = []", [], "from 1 to"),
        ("[flags]\nworkdir = 'x'", [], "only the command"),
        ("[flags]\ntask = 'export'", [], "no figures"),
        (f"by = ['lose']\n{SOME}", [], "names lose"),
        ("seeds = 'ten'", [], "seeds cannot be"),
        ("[grid", [], "must be TOML"),
        ("", [], "it is empty"),
        ("# Later.\n", ["--epochs=1"], "it is empty"),
        ("seeds = 2\n[flags]", [], "would only run the demo"),
        ("[[grid]]\nloss = ['cos']\n[[grid]]\nloss = []", [], "from 1 to"),
        ("[flags]\nrecipe = 'bullseye'\n[grid]\nloss = ['cos', 'ed']", [], "--loss would change"),
        (SOME, ["--shard=2/2"], "from 0 to N - 1"),
        ("", ["--experiment=tabel1"], "Is it table1?"),
        ("", ["--experiment=table1"], "needs --target"),
        (SOME, ["--workdir", "."], "other work"),
    ],
)
def test_a_bad_grid_is_refused(content, flags, message, tmp_path, cache_dir, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(content)
    (tmp_path / "mine.md").write_text("my notes")
    command = ["--task=reproduce", "--experiment=mine.toml", "--cache-dir", cache_dir, *flags]
    assert message in failure(capsys, 2, *command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.md", "mine.toml"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_experiment_runs_its_last_trial_at_a_tiny_size(name, tmp_path, cache_dir):
    experiment, flags = experiments.load(name), [*POISONING, "--victims=m3", "--budget=0.05"]
    if name.startswith("upset"):
        flags = [*TINY, "--classifier-epochs=1", "--train-on=m3", "--victims=m3"]
        flags += ["--weight", "0.05", "0.1"] if "weight" in experiment.flags else []
    elif name.startswith("figure5"):
        flags += ["--defense", "none", "gradient-noise", "epic"]
    elif experiment.seed_flag:
        labels = shapes.load(128, 40)
        trial = {"target index": 0, "target class": int(labels.test.labels[0])}
        trial["base class"] = (trial["target class"] + 1) % 10
        trial["base indices"] = np.flatnonzero(labels.train.labels == trial["base class"]).tolist()
        (tmp_path / "setup.json").write_text(json.dumps([trial]))
        flags = [flag for flag in flags if "budget" not in flag]
        flags += ["--setup", tmp_path / "setup.json"]
    count = len(grid.cells(experiment, grid.given([w for f in flags for w in str(f).split("=")])))
    flags += ["--seeds=1", f"--shard={count - 1}/{count}", "--cache-dir", cache_dir]
    gtdp("--task=reproduce", "--experiment", name, *flags, "--workdir", tmp_path)
    summary = read_json(tmp_path / f"{name}.json")
    assert summary["notes"][0].startswith("Not a reproduction")
    assert summary["rows"][-1]["n"] == 1
    page = (tmp_path / f"{name}.html").read_text()
    assert page.count("image/svg") == len(experiment.plots)
    assert ("image/png" in page) == bool(experiment.pictures)
