"""Every flag of every task either changes what is computed, or is refused."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from gtdp_jax import cli, tasks
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import experiments, grid, settings, setup, trial
from tests.helpers import failure, gtdp, read_json, small_attack, write_photos

# These say where and how a run is carried out. By design they leave its results alone.
PLACES = {"task", "workdir", "cache_dir", "cache_size", "checkpoint_seconds", "chunk_size", "out"}
PLACES |= {"distributed", "coordinator", "num_processes", "process_id", "stream_above"}
# Another value for each of the others. A new flag fails the tests until it has one here.
OTHER = """preset mnist|seed 1|dataset other.npz|data_dir cars|train_size 6|test_size 1
validation_size 4|image_size 12|photo_fit pad|color_profiles ignore|mirror on|imagenet all
model m3|weights clean|epochs 3|learning_rate 0.5|batch_size 4|precision bfloat16|target cars/b
object b|subfolders scenes|target_class 1|adversarial_class 2|known_views 1|known_layout arc
known_at 0|known_files 0.png|victims m3|victim_weights clean|victim_runs 2|defense jpeg
victim_recipe benchmark|augment_victim off|recipe strong|bases aligned|loss cos|epsilon 4
budget 0.2|steps 3|retrains 1|surrogate_epochs 2|restarts 2|ensemble 2|augment_poisoner off
augment_views on|setup setup.JSON|trial 0|poisons other-run|format npz|contents all|images cars/b
checkpoint other|train_on m3|classifier_epochs 2|generator dense|weight 0.5|fidelity 1|scale 0.5
yardsticks off|pgd_size 2"""
OTHER = dict(pair.split() for pair in OTHER.replace("\n", "|").split("|"))
LINEAR = "tests.own_models:Linear"
DATA = f"--dataset photos --model {LINEAR} --epochs 1"
ATTACK = f"{DATA} --target cars/a --target-class 0 --adversarial-class 1 --known-views 2 --steps 2"
ATTACK += " --retrains 0 --victim-runs 1 --budget 0.1"
EVASION = f"{DATA} --classifier-epochs 1"
COMMANDS = {
    "train": DATA,
    "gtdp": ATTACK,
    "evaluate": f"--poisons run --victims {LINEAR}",
    "upset": EVASION,
    "angri": EVASION,
    "export": "--poisons run",
    "predict": "--checkpoint clean --images cars/a",
    "perturb": "--checkpoint upset --images cars/a --adversarial-class 1 --image-size 8",
}


class Claimed(BaseException):
    """Carries a run's identity out, before anything is trained."""


@pytest.fixture(scope="module")
def world(tmp_path_factory, cache_dir):
    """Oblong photos with a colour profile, on which every flag can matter, and runs on them."""
    root = tmp_path_factory.mktemp("flags")
    write_photos(root, [f"photos/{c}/{n}.png" for c in range(3) for n in range(10)], size=(8, 8))
    oblong = ["photos/0/0.png", *(f"cars/{car}/{n}.png" for car in "ab" for n in range(6))]
    write_photos(root, oblong, seed=1, size=(8, 12), wide_gamut=True)
    noise = np.random.default_rng(0).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
    np.savez(root / "other.npz", images=noise, labels=np.arange(30) % 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for words in (
            f"{ATTACK} --workdir run",
            f"{ATTACK} --epsilon 4 --workdir other-run",
            f"--task train {DATA} --workdir clean",
            f"--task upset {EVASION} --yardsticks off --workdir upset",
        ):
            gtdp(*words.split(), "--cache-dir", cache_dir)
    return root


@pytest.mark.parametrize("task", COMMANDS)
def test_every_flag_changes_what_is_computed_or_is_refused(
    task, world, cache_dir, capsys, monkeypatch
):
    def claimed(settings, claim, begin):
        raise Claimed(claim.identity)

    def outcome(*more):
        out = ["--out", "out"] * (task in ("export", "perturb"))
        shutil.rmtree("out", ignore_errors=True)
        words = ["--task", task, *COMMANDS[task].split(), "--cache-dir", str(cache_dir), *out]
        try:
            tasks.run(cli.parse([*words, *more]))
        except Claimed as stop:
            return stop.args[0]
        except InputError:
            return None
        written = {path: path.read_bytes() for path in world.glob("out/**/*.*")}
        return capsys.readouterr().out, written

    monkeypatch.chdir(world)
    monkeypatch.setattr(setup, "carry_out", claimed)
    usual = outcome()
    assert usual is not None and outcome() == usual
    fields = dataclasses.fields(settings.TASKS[task])
    flags = [field.name for field in fields if field.metadata["help"] and field.name not in PLACES]
    flags.remove("preset")  # It only supplies the others' defaults.
    assert [f for f in flags if outcome(f"--{f.replace('_', '-')}", OTHER[f]) == usual] == []


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("--task evaluate --weights w", "--weights"),
        ("--task predict --workdir w", "--workdir"),
        ("--task predict --preset mnist", "--preset"),
        ("--task export --cache-size 1", "--cache-size"),
        ("--recipe bullseye --loss cos", "--loss"),
        ("--recipe random-noise --steps 5", "--steps"),
        ("--setup s --budget 0.1", "--budget"),
        ("--known-files a --known-views 3", "--known-views"),
        ("--validation-size 5 --test-size 5", "--test-size"),
        ("--data-dir d", "--data-dir"),
        ("--stream-above 1", "--stream-above"),
        ("--task upset --train-on m1 --model m2", "--model"),
        ("--task upset --yardsticks off --pgd-size 3", "--pgd-size"),
        ("--task reproduce --summary-only --shard 1/2", "--shard"),
    ],
)
def test_a_flag_that_the_others_make_idle_is_refused(words, flag):
    with pytest.raises(InputError, match=f"^{flag} would change nothing"):
        cli.parse(words.split())


def test_a_repeated_list_adds_up():
    assert cli.parse(["--defense=jpeg", "--defense", "none"]).defense == ("jpeg", "none")
    own = grid.given(["--defense", "jpeg", "--steps", "3", "--defense", "none", "--steps", "5"])
    [cell] = grid.cells(experiments.Experiment("mine"), own)
    assert (cell.settings.defense, cell.settings.steps) == (("jpeg", "none"), 5)


def test_a_class_that_the_user_gave_is_checked_even_if_it_is_the_presets(capsys):
    flags = ["--train-size=128", "--test-size=40", "--target=test:0"]
    assert trial.prepare(cli.parse(flags)).case.target_class == 0
    assert "is of class ball, not mug" in failure(capsys, 2, *flags, "--target-class=mug")
    assert "fixes its known views" in failure(capsys, 2, *flags, "--known-views=5")


@pytest.mark.parametrize(
    ("words", "retrains", "steps"),
    [
        ("", 0, 250),
        ("--train-size 1000 --budget 0.06", 0, 250),
        ("--train-size 50000", 4, 250),
        ("--budget 0.01", 4, 250),
        ("--budget 0.01 --steps 2", 2, 2),
        ("--budget 0.01 --retrains 0", 0, 250),
        ("--dataset mine", 4, 250),
        ("--budget 0.01 --recipe strong", 1, 250),
        ("--recipe strong", 0, 80),
        ("--budget 0.01 --recipe witches-brew", 0, 250),
    ],
)
def test_the_small_preset_skips_retraining_only_at_its_own_size(words, retrains, steps):
    found = cli.parse(["--preset=cifar10-small", *words.split()])
    assert (found.retrains, found.steps) == (retrains, steps)


@pytest.mark.parametrize(
    ("chosen", "words", "epochs"),
    [
        ([], "", {"small": 8}),
        ([], "--victims small levit384", {"small": 8, "levit384": 100}),
        ([], "--victim-recipe benchmark", {"small": 200}),
        ([], "--victim-recipe benchmark --preset cifar10-small", {"small": 200}),
        ([], "--epochs 3", {"small": 3}),
        (["epochs"], "--victims vgg11 --victim-recipe benchmark", {"vgg11": 8}),
        (None, "--victims vgg11", {"vgg11": 40}),
    ],
)
def test_evaluate_inherits_epochs_only_where_they_were_meant(chosen, words, epochs, tmp_path):
    from gtdp_jax.data_pipelines import shapes
    from gtdp_jax.tasks import lineup

    recorded = {"dataset": "shapes", "model": "small", "victims": ["small"], "epochs": 8}
    recorded |= {} if chosen is None else {"chosen": chosen, "mirror": "on"}
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "settings": recorded}))
    found = cli.parse(["--task=evaluate", "--poisons", str(tmp_path), *words.split()])
    assert dict(lineup.resolve(found, shapes.load(10, 10)).victim_epochs) == epochs


def test_evaluate_remembers_that_the_victims_were_fine_tuned(
    tmp_path, cache_dir, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    attack = small_attack(tmp_path, cache_dir)
    gtdp(*attack, "--workdir=first")
    start = tmp_path / "first/victims/tests.own_models-Linear-0"
    gtdp(*attack, "--victim-weights", start.relative_to(tmp_path), "--workdir=tuned")
    gtdp("--task=export", "--poisons=tuned", "--out=export", "--cache-dir=cache")
    monkeypatch.chdir(tmp_path / "first")

    def evaluate(poisons, *more):
        data = ["--data-dir", tmp_path / "set.npz", "--cache-dir", tmp_path / "cache"]
        return [
            "--task=evaluate",
            "--poisons",
            tmp_path / poisons,
            "--victims",
            LINEAR,
            *data,
            *more,
        ]

    assert "were fine-tuned" in failure(capsys, 2, *evaluate("export"))
    for number, (flags, like) in enumerate(
        [
            (evaluate("tuned"), "tuned"),
            (evaluate("export", "--victim-weights", start), "tuned"),
            (evaluate("export", "--victim-weights=none"), "first"),
        ]
    ):
        gtdp(*flags, "--workdir", tmp_path / str(number))
        rows = [read_json(tmp_path / name / "results.json")["rows"] for name in (str(number), like)]
        assert rows[0] == rows[1]


def test_the_benchmarks_set_up_is_read_in_either_case_but_not_for_transfer(tmp_path, capsys):
    entry = {"target index": 0, "target class": 0, "base class": 1, "base indices": [1, 11]}
    flags = ["--train-size=128", "--test-size=40", "--setup"]
    for name in "setup.JSON", "cifar10_transfer_learning.json":
        (tmp_path / name).write_text(json.dumps([entry]))
    assert trial.prepare(cli.parse([*flags, str(tmp_path / "setup.JSON")])).indices.tolist() == [
        1,
        11,
    ]
    assert "transfer-learning" in failure(capsys, 2, *flags, tmp_path / name)
