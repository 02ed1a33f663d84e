"""A result is used again if, and only if, the same thing would be computed."""

import dataclasses
import functools
import shutil
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtdp_jax import models
from gtdp_jax.runs import checkpoints, programs
from gtdp_jax.tasks import catalog, identity
from gtdp_jax.training import Recipe, Trainer
from tests.helpers import failure, gtdp, outputs, read_json, small_attack

MODELS = """
import flax.linen as nn
import my_helper

class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        import my_lazy_helper

        x = my_lazy_helper.GAIN * my_helper.activate(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes)(x)

class Wide(Net):
    pass
"""
CELL = """
import jax.numpy as jnp
import numpy as np
from gtdp_jax.defenses import Defense

LEVEL = {}

def dim(key, images, labels):
    return images * LEVEL, labels

def last_image(images):
    images[-1] = 100 * LEVEL
    return images

def confident(evidence):
    spread = np.abs(evidence.logits).max(1)
    return spread <= np.quantile(spread, LEVEL)

mix = lambda: Defense(mix=dim)
transform = lambda: Defense(transform=last_image)
keep = lambda: Defense(keep=confident)
prune = lambda: Defense(prune=confident)
"""


@pytest.fixture
def attack(tmp_path, cache_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return small_attack(tmp_path, cache_dir)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Saves a module of the user's, as if a new process would then import them all."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]

    def save(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        forget()

    yield save
    forget()


def trained(capsys):
    """The names of what was trained or crafted since the last call."""
    lines = capsys.readouterr().err.splitlines()
    return sorted(line.partition(": done")[0] for line in lines if ": done in" in line)


@pytest.mark.versions
def test_a_programs_digest_follows_its_constants_and_not_its_name_or_device(monkeypatch):
    def digest(fn):
        return programs.traced(fn, np.zeros(3, np.float32))[0]

    table, other = np.arange(30_000.0).reshape(3, -1), np.arange(30_000.0).reshape(3, -1)
    other[1, 5000] = 0
    assert digest(lambda x: x @ table) == digest(lambda y: y @ table.copy())
    assert digest(lambda x: x @ table) != digest(lambda x: x @ other)
    assert digest(jax.jit(lambda x: x @ table)) != digest(jax.jit(lambda x: x @ other))
    in_python = [lambda x, f=f: jax.pure_callback(f, x, x) for f in (np.sin, np.cos, np.sin)]
    assert len(set(map(digest, in_python))) == 2

    trainer = Trainer(models.Classifier(models.SmallNet((64, 64))), Recipe(), (16, 8, 8, 3))
    on_cpu = identity.of_training.__wrapped__(trainer)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert identity.of_training.__wrapped__(trainer) == on_cpu


@pytest.mark.parametrize(
    ("helper", "edit"),
    [("my_helper", "from jax.nn import sigmoid as activate"), ("my_lazy_helper", "GAIN = 3")],
)
def test_editing_a_helper_retrains_every_model_that_uses_it(helper, edit, attack, write, capsys):
    write("my_models", MODELS)
    write("my_helper", "from jax.nn import tanh as activate")
    write("my_lazy_helper", "GAIN = 2")
    flags = [*attack, "--victims", "my_models:Net", "my_models:Wide"]
    gtdp(*flags, "--workdir=first")
    capsys.readouterr()
    write("my_models", f"# A comment.\n{MODELS}")
    gtdp(*flags, "--workdir=first")
    assert trained(capsys) == []

    write(helper, edit)
    assert "training of my_models:Net changed" in failure(capsys, 2, *flags, "--workdir=first")
    gtdp(*flags)
    names = [f"{side}my_models-{name}-0" for side in ("control-", "") for name in ("Net", "Wide")]
    assert trained(capsys) == names


@pytest.mark.parametrize("piece", ["mix", "transform", "keep", "prune"])
def test_a_defence_redefined_in_a_notebook_is_run_again(
    piece, attack, capsys, monkeypatch, tmp_path
):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    flags = [*attack, "--defense", "none", f"notebook:{piece}"]
    exec(CELL.format(0.9), vars(notebook))
    gtdp(*flags, "--workdir=first")
    capsys.readouterr()
    exec(CELL.format("0.9  # As before."), vars(notebook))
    for folder in "first", "same":
        gtdp(*flags, "--workdir", folder)
    assert trained(capsys) == []
    assert outputs(tmp_path / "same") == outputs(tmp_path / "first")

    notebook.LEVEL = 0.5  # The functions are the very same objects.
    assert "Give another --workdir" in failure(capsys, 2, *flags, "--workdir=first")
    gtdp(*flags, "--workdir=second")
    assert [name.partition("notebook-")[2] for name in trained(capsys)] == [f"{piece}-0"] * 2
    key = ("logits.npz", f"clean_tests.own_models:Linear/notebook:{piece}")
    assert outputs(tmp_path / "first")[0][key] != outputs(tmp_path / "second")[0][key]


def test_a_checkpoint_from_before_a_recipe_changed_is_not_finished(attack, capsys, monkeypatch):
    flags, save = [*attack, "--checkpoint-seconds=0", "--workdir=run"], checkpoints.Series.save

    def stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpoints.Series, "save", stop)
        gtdp(*flags)
    changed = dataclasses.replace(catalog._USERS_OWN.recipe, momentum=0.5)
    monkeypatch.setattr(catalog, "_USERS_OWN", catalog._USERS_OWN._replace(recipe=changed))
    assert "training of tests.own_models:Linear changed" in failure(capsys, 2, *flags)


def test_a_changed_loss_is_crafted_again(attack, capsys, monkeypatch):
    gtdp(*attack, "--workdir=run")
    loss = functools.partial(lambda f, *pair: jnp.sqrt(f(*pair)), catalog.LOSSES["mul"])
    monkeypatch.setitem(catalog.LOSSES, "mul", loss)
    assert "crafting of the poisons changed" in failure(capsys, 2, *attack, "--workdir=run")


def test_spelling_out_defaults_is_the_same_run(attack, tmp_path):
    gtdp(*attack, "--defense", "none", "jpeg", "epic")
    spelled = """--augment-victim on --augment-poisoner on --augment-views off --bases random
        --victim-recipe paper --learning-rate 0.01 --surrogate-epochs 2 --image-size 8 --mirror off
        --precision float32 --train-size 48 --defense none jpeg=10 epic=0.1"""
    gtdp(*attack, *spelled.split())
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_a_run_folder_alone_is_enough_to_resume(attack, tmp_path, capsys, monkeypatch):
    """As when process 0 is another machine after a restart."""
    flags = [*attack, "--victim-runs=2", "--checkpoint-seconds=0", "--workdir=run"]
    save, moments = checkpoints.Series.save, ["crafting", "control-tests.own_models-Linear-1"]

    def stop(series, *arguments):
        save(series, *arguments)
        if moments and series._path.name == moments[0]:
            del moments[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Series, "save", stop)
    for machine in "ab":
        with pytest.raises(SystemExit):
            gtdp(*flags, "--cache-dir", machine)
    gtdp(*flags, "--cache-dir=c")
    names = trained(capsys)
    assert len(names) == len(set(names)) == 6


def test_a_grid_redoes_only_what_changed_and_never_loses_its_tables(
    attack, write, tmp_path, capsys
):
    def run(*defenses):
        (tmp_path / "grid.toml").write_text(f"[flags]\ndefense = {list(defenses)}")
        return ["--task=reproduce", "--experiment=grid.toml", *attack, "--workdir=grid"]

    write("my_defense", CELL.format(0.9))
    gtdp(*run("none", "my_defense:mix"))
    first = read_json(tmp_path / "grid/grid.json")
    capsys.readouterr()
    write("my_defense", CELL.format("0.9  # A comment."))
    gtdp(*run("none", "my_defense:mix"))
    assert trained(capsys) == [] and read_json(tmp_path / "grid/grid.json") == first

    write("my_defense", "a syntax error")
    assert "SyntaxError" in failure(capsys, 2, *run("none", "my_defense:mix"))
    assert read_json(tmp_path / "grid/grid.json") == first

    write("my_defense", CELL.format(0.2))
    gtdp(*run("none", "my_defense:mix"))
    assert [name.endswith("mix-0") for name in trained(capsys)] == [True, True]
    rows = read_json(tmp_path / "grid/grid.json")["rows"]
    assert rows[0] == first["rows"][0] and rows[1]["margin"] != first["rows"][1]["margin"]
    assert [read_json(path) for path in tmp_path.glob("grid/earlier-tables/*/grid.json")] == [first]

    gtdp(*run("none", "my_defense:mix", "jpeg"))
    assert [name.endswith("jpeg-0") for name in trained(capsys)] == [True, True]
    shutil.rmtree(tmp_path / "grid")  # The cache's notes now lead nowhere.
    gtdp(*run("none"))
    assert trained(capsys) == ["crafting", "tests.own_models-Linear-0"]
