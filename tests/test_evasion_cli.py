"""--task=upset, angri and perturb."""

import contextlib
import json

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from gtdp_jax import cli, load_generator, loop, sharding, training
from gtdp_jax.data_pipelines import photos, shapes
from gtdp_jax.runs import files
from gtdp_jax.tasks import evasion_setup, saved
from tests.helpers import failure, gtdp, read_json, write_photos

OWN = "tests.own_models:Noisy"
TINY = ["--train-size=128", "--test-size=20", "--classifier-epochs=2", "--epochs=3"]
TINY += ["--batch-size=64", "--learning-rate=0.01"]
SWEEP = ["--task=upset", *TINY, "--train-on", OWN, "--victims", OWN, "m3", "--weight", "0", "9"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("sweep")
    gtdp(*SWEEP, "--pgd-size=5", "--workdir", folder, "--cache-dir", cache_dir)
    return folder


def test_the_papers_presets():
    for task, weight, scale in ("upset", 0.06, 2), ("angri", 0.1, None):
        for preset, model in ("mnist", "m1"), ("cifar10", "c1"):
            s = cli.parse(["--task", task, "--preset", preset])
            assert (s.dataset, s.model, s.epochs, s.recipe) == (preset, model, 25, "paper")
            assert (s.train_size, s.test_size, s.epsilon) == (None, None, None)
        campaign = evasion_setup.prepare(cli.parse(["--task", task, *TINY, "--generator=conv"]))
        assert (campaign.settings.weight, campaign.blueprint.scale) == ((weight,), scale)
        assert campaign.trainer.price_output == (task == "upset")


def test_a_sweep_has_a_row_per_victim_and_weight(sweep):
    rows = read_json(sweep / "results.json")["rows"]
    assert [(r["victim"], r["weight"], r["attack"]) for r in rows] == [
        (victim, weight, attack)
        for weight in (0, 9)
        for victim, attack in ((OWN, "self"), ("m3", "cross"))
    ]
    assert rows[0]["fidelity_score"] > 2 * rows[2]["fidelity_score"]
    assert rows[0]["tfr"] > rows[0]["clean_tfr"] == (1 - rows[0]["clean_accuracy"]) / 9
    for name, pairs in ("direct", 180), ("pgd", 45):
        yardstick = rows[0]["yardsticks"][name]
        assert yardstick["fidelity_score"] == pytest.approx(rows[0]["fidelity_score"], rel=0.1)
        assert yardstick["pairs"] == pairs and yardstick["tfr"] > rows[0]["clean_tfr"]
    html = (sweep / "report.html").read_text()
    assert html.count(' src="') == html.count(' src="data:') > 200


def test_the_scores_follow_from_the_saved_generator_and_victim(sweep):
    generator, test = load_generator(sweep / "generators/weight-0.0"), shapes.load(1, 20).test
    blueprint, variables, *_ = saved.load(sweep / "victims/m3-0")
    targets = (test.labels[:, None] + np.arange(1, 10)[None]).ravel() % 10
    perturbed = generator.perturb(test.images.repeat(9, 0), targets)
    verdicts = training.predict(blueprint.build(), variables, perturbed).argmax(1)
    row = read_json(sweep / "results.json")["rows"][1]
    assert (row["tfr"], row["mr"]) == (
        np.mean(verdicts == targets),
        np.mean(verdicts != test.labels.repeat(9)),
    )
    for images, target in (test.images, 10), (test.images, "boat"), (test.images / 255, 1):
        with pytest.raises(ValueError, match=r"uint8|from 0 to 9"):
            generator.perturb(images, target)


def test_perturb_saves_what_python_gives_and_overwrites_nothing(sweep, tmp_path, cache_dir, capsys):
    source = write_photos(tmp_path / "in", ["a.png", "a.jpg", "deep/b.png"])
    one = sweep / "generators/weight-0.0"
    flags = ["--task=perturb", "--images", source, "--cache-dir", cache_dir, "--checkpoint", one]
    flags += ["--adversarial-class=can", "--out"]
    gtdp(*flags, tmp_path / "out")
    before, after = (photos.find(f, recursive=True) for f in (source, tmp_path / "out"))
    assert [file.name for file in after] == ["a.jpg.png", "a.png.png", "b.png.png"]
    expected = load_generator(one).perturb(photos.read_all(before, (32, 32)), "can")
    np.testing.assert_array_equal(photos.read_all(after, (32, 32)), expected)

    assert "nothing is overwritten" in failure(capsys, 2, *flags, source)
    flags.append(tmp_path / "new")
    assert "several generators" in failure(capsys, 2, *flags, "--checkpoint", sweep)
    assert "no trained generator" in failure(capsys, 2, *flags, "--checkpoint", source)
    assert "from 0 to 9" in failure(capsys, 2, *flags, "--adversarial-class=10")
    Image.new("RGB", (50, 40)).save(source / "big.png")
    assert "big.png is 50 by 40" in failure(capsys, 2, *flags)
    assert not (tmp_path / "new").exists()
    gtdp(*flags, "--image-size=32")
    assert len(photos.find(tmp_path / "new", recursive=True)) == 4


def test_stopped_at_every_write_a_run_ends_the_same(sweep, tmp_path, cache_dir, monkeypatch):
    staged, seen = files.staged, set()

    def stop_once(path):
        if path not in seen and (not path.name.isdigit() or path.name == "3"):
            seen.add(path)
            raise KeyboardInterrupt
        return staged(path)

    monkeypatch.setattr(files, "staged", stop_once)
    flags = [*SWEEP[:-1], "--pgd-size=5", "--checkpoint-seconds=0", "--cache-dir", cache_dir]
    for _ in range(60):
        with contextlib.suppress(SystemExit):
            gtdp(*flags, "--workdir", tmp_path)
            break
    assert any(path.name == "3" for path in seen)
    assert (
        read_json(tmp_path / "results.json")["rows"]
        == read_json(sweep / "results.json")["rows"][:2]
    )
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [p["epoch"] for p in map(json.loads, lines) if p["curve"] == "weight-0.0"] == [0, 1, 2]


def test_strong_angri_on_own_data_against_two_within_a_bound(tmp_path, cache_dir):
    images = np.random.default_rng(0).integers(256, size=(40, 9, 14), dtype=np.uint8)
    np.savez(tmp_path / "set.npz", images=images, labels=np.arange(40) % 2, classes=["<b>", "$_$"])
    common = ["--dataset", tmp_path / "set.npz", "--cache-dir", cache_dir, "--epochs=4"]
    gtdp("--task=train", *common, "--model=m3", "--workdir", tmp_path / "$_$")
    flags = ["--task=angri", "--recipe=strong", "--epsilon=3.9", "--weight=0"]
    flags += ["--learning-rate=0.05"]
    flags += ["--validation-size=8", "--train-on", OWN, tmp_path / "$_$"]
    gtdp(*flags, *common, "--workdir", tmp_path / "run")
    for row in read_json(tmp_path / "run/results.json")["rows"]:
        assert (row["linf"], row["pairs"], row["attack"]) == (3, 8, "self")
        assert max(yardstick["linf"] for yardstick in row["yardsticks"].values()) <= 3
    assert "<b>" not in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--weight 0.1 -0.1", "--weight must be at least 0, not -0.1"),
        ("--weight nan", "--weight"),
        ("--weight 1 2 --fidelity 1", "Give one"),
        ("--scale 0", "--scale"),
        ("--epsilon 0.03", "give 8"),
        ("--train-on m9", "not a model"),
        ("--victims vgg11 --image-size 28", "too small"),
        ("--victims {sweep}/victims/m3-0 --image-size 28", "does not fit these"),
        ("--generator conv --image-size 28", "printed for 32x32"),
        ("--task angri --generator dense --scale 1", "no --scale"),
        ("--validation-size 128 --test-size 500", "leaves none"),  # The preset's test size.
    ],
)
def test_bad_input_is_refused_before_a_run_begins(flags, cause, sweep, capsys, tmp_path, cache_dir):
    places = ["--workdir", tmp_path / "run", "--cache-dir", cache_dir]
    assert cause in failure(
        capsys, 2, "--task=upset", *TINY, *places, *flags.format(sweep=sweep).split()
    )
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    sweep, tmp_path, cache_dir, capsys, monkeypatch
):
    run = loop.run

    def diverge_at_step_three(*arguments):
        for done, [state] in run(*arguments):
            yield (
                done,
                sharding.Dealt(
                    sharding.Layout(),
                    [state._replace(loss=state.loss * (jnp.nan if done == 3 else 1))],
                    1,
                ),
            )

    monkeypatch.setattr(loop, "run", diverge_at_step_three)
    flags = [*SWEEP, "--checkpoint-seconds=0", "--workdir", tmp_path, "--cache-dir", cache_dir]
    assert "stopped being finite by step 3" in failure(capsys, 1, *flags)
    assert [path.name for path in (tmp_path / "checkpoints/weight-0.0").iterdir()] == ["2"]
