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

from gtdp_jax import hosts
from gtdp_jax.errors import DamagedError, InputError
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
    margin: int = 0  # As in `photos.Frame`.

    def build(self, precision: str = "float32") -> nn.Module:
        if plugins.is_plugin(self.model):
            factory = plugins.load(self.model).factory
            return Foreign(factory, len(self.classes), fast_products=precision == "bfloat16")
        body = catalog.MODELS[self.model].body
        return Classifier(body, len(self.classes), self.mean, self.std, precision)


class Trained(NamedTuple):
    blueprint: Blueprint
    variables: Any
    curve: list[dict[str, float]]  # Training loss and accuracy by epoch.
    dropped: tuple[int, ...] = ()  # The training images that a defence removed.


def save(path: epath.Path, trained: Trained, key: str | None = None) -> None:
    """`key` is a fingerprint of all that shaped the model, by which a run knows it again."""
    card = dataclasses.asdict(trained.blueprint) | {
        "curve": trained.curve,
        "dropped": trained.dropped,
        "key": key,
    }
    write(path, _CARD, card, trained.variables)


@hosts.once
def load(path: epath.PathLike) -> Trained:
    """Reads a saved classifier, or the one in a `train` run's folder."""
    folder, found = _folder(path), blueprint(path)
    with reading(folder, _CARD) as card:
        variables = checkpoints.restore(folder / "variables", shapes(found))
        return Trained(found, variables, card["curve"], tuple(card.get("dropped", ())))


@hosts.once
def blueprint(path: epath.PathLike) -> Blueprint:
    """What `load` would build, without building it."""
    with reading(_folder(path), _CARD) as card:
        lists = {name: tuple(card[name]) for name in ("classes", "image_shape", "mean", "std")}
        return Blueprint(str(card["model"]), margin=int(card.get("margin", 0)), **lists)


@hosts.once
def key(folder: epath.Path) -> str | None:
    with reading(folder, _CARD) as card:
        return card.get("key")


def shapes(blueprint: Blueprint) -> Any:
    return _shapes(blueprint.build(), blueprint.image_shape)


@functools.cache
def _shapes(model: nn.Module, image_shape: tuple[int, ...]) -> Any:
    image = jax.ShapeDtypeStruct((1, *image_shape), "float32")
    return jax.eval_shape(model.init, jax.random.key(0), image)


@hosts.once
def write(path: epath.Path, card_name: str, card: dict[str, Any], variables: Any) -> None:
    files.remove(path)
    with files.staged(path) as partial:
        checkpoints.save(partial / "variables", variables)
        files.write_json(partial / card_name, {"format": FORMAT, **card})


@contextlib.contextmanager
def reading(folder: epath.Path, card_name: str) -> Iterator[dict[str, Any]]:
    """The card that `write` wrote. Whatever goes wrong in the block is blamed on the folder."""
    try:
        card = files.read_json(folder / card_name)
        if card["format"] > FORMAT:
            raise InputError(f"{folder} was written by a newer release. Upgrade gtdp-jax.")
        yield card
    except (ValueError, KeyError, TypeError) as error:
        if type(error) is InputError:
            raise
        raise DamagedError(
            f"cannot read the {card_name.removesuffix('.json')} in {folder}: it is damaged. "
            "Restore it, or delete its run's results.json and repeat that run's command."
        ) from error


def _folder(path: epath.PathLike) -> epath.Path:
    path = epath.Path(path)
    folder = next((f for f in (path, path / "classifier") if files.is_whole(f / _CARD)), None)
    if folder is None:
        raise InputError(
            f"{path} holds no trained classifier. Give a finished train run's folder, "
            "or one of the folders under another run's victims/."
        )
    return folder
