"""What a summary or a table claims has been checked."""

import dataclasses
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from scipy import stats

from gtdp_jax import cli, defenses, intervals
from gtdp_jax.augment import RandomShift
from gtdp_jax.data_pipelines import cifar10, pickles, shapes
from gtdp_jax.poisoning import baselines
from gtdp_jax.poisoning.crafting import Crafter, aim
from gtdp_jax.report import findings, grid
from gtdp_jax.runs import imports
from gtdp_jax.tasks import craft, trial
from tests.helpers import gtdp, read_json, small_attack, write_photos
from tests.test_defenses import IMAGES, KEY, LABELS, PLAIN

LINEAR = "tests.own_models:Linear"


@pytest.fixture
def attack(tmp_path, cache_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return small_attack(tmp_path, cache_dir)


def test_poisons_flip_held_out_views(tmp_path, cache_dir):
    """The demo, cut down. Rounding moves its rate by tens of points, hence the loose bound."""
    flags = ["--seed=2", "--steps=30", "--retrains=0", "--victim-runs=1", "--test-size=200"]
    gtdp(*flags, "--workdir", tmp_path, "--cache-dir", cache_dir)
    [row] = read_json(tmp_path / "results.json")["rows"]
    assert row["success_rate"]["mean"] > 0.4 and row["clean_success_rate"]["mean"] < 0.05
    assert row["margin"]["mean"] > row["clean_margin"]["mean"] + 2
    assert row["validation_accuracy"]["mean"] > 0.8


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize(
    "chances", [(0.9, 0, 0.1), (0.5, 0, 0.5), (0.03, 0, 0.97), (0.2, 0.8, 0), (0, 0.9, 0.1)]
)
def test_intervals_cover_the_mean_of_few_bounded_values(count, chances):
    levels, rng = np.array([0, 0.7, 1]), np.random.default_rng(0)
    samples = rng.choice(levels, (4000, count), p=chances)
    ends = np.array([intervals.of_mean(sample, (0, 1)) for sample in samples])
    assert np.mean((ends[:, 0] <= levels @ chances) & (levels @ chances <= ends[:, 1])) > 0.94
    assert ends.min() >= 0 and ends.max() <= 1


def test_intervals_are_the_known_ones_where_those_hold():
    exact = stats.binomtest(3, 20).proportion_ci()
    assert intervals.of_mean(np.arange(20) < 3, (0, 1)) == pytest.approx(exact)
    values = [3.0, 9, 4, 7, 1]
    assert intervals.of_mean(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert intervals.of_mean([0.5], (0, 1)) is None and intervals.of_mean([2, 2]) is None
    low, high = intervals.of_mean([0.5] * 100, (0, 1))
    assert 0.48 < low < 0.5 < high < 0.52


def outcome(seed, target, rate, misread=0, **labels):
    names = "success_rate", "clean_success_rate", "clean_misclassification_rate"
    row = {name: {"mean": mean} for name, mean in zip(names, (rate, 0, misread), strict=True)}
    rows = [row | {"victim": "m", "defense": d, "target": target} for d in ("none", "jpeg")]
    results = {"rows": rows, "synthetic": False, "notes": [], "held_out_views": 3}
    results |= {"target_class": "car"}
    finished = None if rate is None else results
    return findings.Outcome("trial", {"seed": str(seed), **labels}, finished, [], None)


def test_a_grids_intervals_stay_within_bounds_and_one_object_has_one():
    outcomes = [outcome(n, "car", r, loss="cos") for n, r in enumerate([0, 1])]
    outcomes += [outcome(n, "car", r, loss="mul") for n, r in enumerate([0.9, 0.7])]
    *_, mul, _ = findings.tabulate(outcomes, ["loss"], (), ["loss"]).rows
    assert -100 <= mul.difference.interval[0] < 30 < mul.difference.interval[1] <= 100
    assert 0 < mul.estimates["success_rate"].interval[0] < 80

    once = findings.estimate([10, 50, 90], "abc", "012", (0, 100))
    assert findings.estimate([10, 50, 90] * 4, "abc" * 4, "0123456789ab", (0, 100))[:2] == once[:2]


def test_a_failed_first_trial_leaves_the_baseline_where_it_was():
    rates = {"cos": [None, 0.2], "mul": [0.9, 0.5]}
    outcomes = [outcome(n, f"car {n}", rates[x][n], loss=x) for n in range(2) for x in rates]
    rows = findings.tabulate(outcomes, ["loss"], (), ["loss"]).rows
    assert [(row.labels["loss"], row.planned) for row in rows[::2]] == [("cos", 2), ("mul", 2)]
    assert rows[0].difference is None and rows[2].difference.mean == pytest.approx(30)
    outcomes = [outcome(0, "car", r, loss=x) for x, r in (("cos", None), ("mul", 1), ("ed", 0))]
    assert not any(
        row.difference for row in findings.tabulate(outcomes, ["loss"], (), ["loss"]).rows
    )


def test_cautions_reach_every_form_of_a_grids_table():
    outcomes = [outcome(seed, "car", 0, misread=1) for seed in range(4)]
    table = findings.tabulate(outcomes, [])
    for document in grid.documents(grid.Summary("g", "G", ["Mine."], table, outcomes, [], {}, [])):
        assert document.count(b"control misreads the object (4 of 4)") == 2


def test_a_filter_that_drops_nearly_everything_is_not_scored(attack, tmp_path, capsys):
    gtdp(
        *attack,
        "--budget=0.3",
        "--defense",
        "spectral",
        "none",
        "random-removal=1",
        "--workdir=run",
    )
    summary = capsys.readouterr().out
    dropped, plain, empty = read_json(tmp_path / "run/results.json")["rows"]
    assert dropped["lost_rate"]["mean"] > 0.8 and empty["lost_rate"]["mean"] == 1
    assert dropped["success_rate"] is dropped["margin"] is empty["success_rate"] is None
    assert summary.count("not scored") == 2 and "spectral has no success rate" in summary

    logits = np.load(tmp_path / "run/logits.npz")
    for prefix in "", "clean_":
        held_out = logits[prefix + LINEAR][0, ~logits["known"]]
        margin = np.mean(held_out[:, 1] - held_out[:, [0, 2]].max(1))
        assert plain[f"{prefix}margin"]["mean"] == pytest.approx(margin, abs=1e-6)
        assert f"{margin:+.1f}" in summary
    assert "93.8% of their class" in summary


def test_evaluate_says_truly_which_views_the_poisoner_knew(attack, tmp_path, capsys):
    gtdp(*attack, "--workdir=run")
    flags = ["--task=evaluate", "--victims", LINEAR, "--cache-dir=cache"]
    write_photos(tmp_path / "other", [f"{n}.png" for n in range(4)], seed=9)
    gtdp(*flags, "--poisons=run", "--target=other", "--workdir=a")
    assert "knew none of its 4 views" in capsys.readouterr().out

    logits, views = np.load(tmp_path / "run/logits.npz"), np.load(tmp_path / "views.npz")["images"]
    brighter = np.minimum(views[logits["known"]][0], 254) + 1
    Image.fromarray(brighter).save(tmp_path / "other/again.png")
    gtdp(*flags, "--poisons=run", "--target=other", "--workdir=b")
    assert "knew 1 views of it; 4 were held out" in capsys.readouterr().out

    np.savez("bare.npz", **np.load("run/poisons.npz"))
    told = ["--dataset=set.npz", "--target=other", "--target-class=0", "--known-views=2"]
    gtdp(*flags, "--poisons=bare.npz", *told, "--epochs=1", "--victim-runs=1", "--workdir=c")
    assert "does not record which views" in capsys.readouterr().out


def test_one_classifier_under_two_names_is_no_cross_attack(attack, tmp_path):
    data = ["--dataset=set.npz", "--epochs=1", "--cache-dir=cache"]
    for seed in "01":
        gtdp("--task=train", *data, "--model", LINEAR, "--seed", seed, "--workdir", f"runs/m{seed}")
    names = ["--train-on", "runs/m0", "./runs/m0", "--victims", "runs/m0/", "runs/m0/classifier"]
    gtdp("--task=upset", *data, *names, "runs/m1", "--yardsticks=off", "--workdir=run")
    results = read_json(tmp_path / "run/results.json")
    assert [row["attack"] for row in results["rows"]] == ["self", "self", "cross"]
    assert results["train_on"] == ["runs/m0"]


def test_combined_defences_draw_from_different_keys():
    seen = []

    def note(key):
        seen.append(jax.random.key_data(key).tobytes())

    mix = defenses.Defense(mix=lambda key, *batch: note(key) or batch)
    update = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda x, state, params=None, **extra: note(extra["key"]) or (x, state)
    )
    noise = defenses.Defense(gradient=update)
    (mix + mix + (mix + mix)).mix(KEY, IMAGES, LABELS)
    assert len(set(seen)) == 4
    seen.clear()
    joined = (noise + noise + (noise + noise)).gradient
    joined.update(0.0, joined.init(0.0), key=KEY)
    assert len(set(seen)) == 4


@pytest.mark.parametrize("channels", [1, 5])
def test_a_default_crafter_keeps_the_channels(channels):
    bases, weights = np.full((2, 4, 4, channels), 0.5), jnp.eye(16 * channels, 3)
    surrogate = aim(lambda w, x: x.reshape(len(x), -1) @ w, weights, bases / 2, 1)

    def step(crafter):
        state = crafter.init(KEY, bases)
        return jax.eval_shape(crafter.step, KEY, state, [surrogate], bases, np.ones(2, int))[0]

    assert step(Crafter()).delta.shape == bases.shape
    for crafter in Crafter(learning_rate=(0.1,) * 3), Crafter(augment=RandomShift((0.5,) * 3)):
        with pytest.raises(ValueError, match=f"fit {channels} channels"):
            step(crafter)


@pytest.mark.parametrize(
    ("recipe", "levels"),
    [
        ("paper", (3.27, 3.21, 3.91)),
        ("witches-brew", (6.30, 6.21, 6.67)),
        ("bullseye", (2.06, 2.03, 2.05)),
    ],
)
def test_each_method_takes_its_authors_step(recipe, levels):
    found = trial.prepare(cli.parse(["--train-size=128", "--test-size=40", "--recipe", recipe]))
    data = dataclasses.replace(found.case.dataset, name="cifar10", std=cifar10.STD)
    found = dataclasses.replace(found, case=dataclasses.replace(found.case, dataset=data))
    assert 255 * craft.make_search(found).crafter.rate(0) == pytest.approx(levels, abs=0.01)
    assert 255 * baselines.bullseye(Crafter()).rate(0)[0] == pytest.approx(2.06, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("--epochs 40", range(5, 36, 5)),
        ("--epochs 40 --epsilon 8", range(10, 35, 2)),
        ("--victim-recipe benchmark --epsilon 8", range(30, 151, 10)),
    ],
)
def test_epic_selects_when_its_authors_do(flags, epochs):
    words = ["--train-size=128", "--test-size=40", "--model=m3", "--defense=epic", *flags.split()]
    lineup = trial.prepare(cli.parse(words)).lineup
    length = lineup.plans[0].trainer.recipe.epochs
    assert lineup.guards[0].defense.pruning_epochs(length) == set(epochs)


def test_epic_chooses_medoids_among_dropped_images_too_and_they_stay_dropped(monkeypatch):
    shown = []
    monkeypatch.setitem(
        defenses.epic.__globals__, "keep_grouped", lambda x, y, _: shown.append(len(y)) or y < 2
    )
    defense = defenses.epic() + defenses.Defense(
        prune=lambda e: shown.append(len(e.labels)) or e.labels < 9
    )
    trainer = defense.trainer(PLAIN)
    state = trainer.init(KEY)._replace(keep=LABELS > 0)
    keep = defense.revise(trainer, KEY, IMAGES, LABELS, None, 1, state).keep
    assert shown == [12, 8] and (keep == (LABELS == 1)).all()


def test_a_triggered_target_is_scored_with_its_patch(tmp_path):
    torch = pytest.importorskip("torch")
    data, patch = shapes.load(20, 10), torch.rand(5, 4, 3).permute(2, 0, 1)
    contents = {
        "poisons": [(Image.fromarray(data.train.images[3]), torch.tensor(3))],
        "base_indices": torch.arange(10)[3:4],
        "target": (Image.fromarray(data.test.images[7]), 7, patch, [27, 20]),
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(content))
    expected = data.test.images[7].copy()
    expected[20:25, 27:31] = patch.mul(255).byte().permute(1, 2, 0)
    found = imports.load(tmp_path, data)
    np.testing.assert_array_equal(found.target.images[0], expected)
    assert (found.indices.tolist(), found.labels.tolist()) == ([3], [3])

    class Hostile:
        """PyTorch's own reader would unpickle these bytes, and make the folder."""

        def __reduce__(self):
            inner = io.BytesIO(b"cos\nmkdir\n(V" + str(tmp_path / "ran").encode() + b"\ntR.")
            return torch.storage._load_from_bytes, (inner.getvalue(),)

    with pytest.raises(ValueError, match="as plain data"):
        pickles.loads(pickle.dumps(Hostile()), "it")
    assert not (tmp_path / "ran").exists()
