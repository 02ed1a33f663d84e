"""A trained classifier as a folder: `classifier.json`, and its variables through Orbax."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from etils import epath

from gtdp_jax.errors import InputError
from gtdp_jax.models import Classifier, Foreign
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.tasks import catalog, plugins

FORMAT = 1
_CARD = "classifier.json"


@dataclass(frozen=True)
class Blueprint:
    """All that rebuilding a classifier takes, apart from its weights."""

    model: str
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def build(self, precision: str = "float32") -> nn.Module:
        if plugins.is_plugin(self.model):
            return Foreign(plugins.load(self.model).factory, len(self.classes))
        body = catalog.MODELS[self.model].body
        return Classifier(body, len(self.classes), self.mean, self.std, precision)


class Trained(NamedTuple):
    blueprint: Blueprint
    variables: Any
    curve: list[dict[str, float]]  # Training loss and accuracy by epoch.


def save(path: epath.Path, trained: Trained) -> None:
    card = {"format": FORMAT, **dataclasses.asdict(trained.blueprint), "curve": trained.curve}
    with files.staged(path) as partial:
        checkpoints.save(partial / "variables", trained.variables)
        files.write_json(partial / _CARD, card)


def load(path: epath.PathLike) -> Trained:
    """Reads a saved classifier, or the one in a `train` run's folder."""
    with _card(path) as (folder, found, curve):
        return Trained(found, checkpoints.restore(folder / "variables", shapes(found)), curve)


def blueprint(path: epath.PathLike) -> Blueprint:
    """What `load` would build, without building it."""
    with _card(path) as (_, found, _):
        return found


@functools.cache
def shapes(blueprint: Blueprint) -> Any:
    image = jax.ShapeDtypeStruct((1, *blueprint.image_shape), "float32")
    return jax.eval_shape(blueprint.build().init, jax.random.key(0), image)


@contextlib.contextmanager
def _card(path: epath.PathLike) -> Iterator[tuple[epath.Path, Blueprint, Any]]:
    path = epath.Path(path)
    folder = next((f for f in (path, path / "classifier") if (f / _CARD).exists()), None)
    if folder is None:
        raise InputError(
            f"{path} holds no trained classifier. Give a finished train run's folder, "
            "or one of the folders under a gtdp run's victims/."
        )
    try:
        card = files.read_json(folder / _CARD)
        if card["format"] > FORMAT:
            raise ValueError("a newer release wrote it")
        sequences = (tuple(card[name]) for name in ("classes", "image_shape", "mean", "std"))
        yield folder, Blueprint(str(card["model"]), *sequences), card["curve"]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise InputError(
            f"cannot read the classifier in {folder} ({cause}). Restore it, or delete it and "
            "train it again."
        ) from error
