"""A generator by its names, and a trained one as a folder: `generator.json` and its variables."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.typing import ArrayLike

from gtdp_jax import hosts
from gtdp_jax.errors import DamagedError, InputError
from gtdp_jax.evasion.attack import Attack
from gtdp_jax.inference import in_batches
from gtdp_jax.models import generators
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.tasks import saved

NETWORKS = {
    ("upset", "dense"): generators.UpsetDense,
    ("upset", "conv"): generators.UpsetConv,
    ("upset", "small"): generators.UpsetSmall,
    ("angri", "dense"): generators.AngriDense,
    ("angri", "conv"): generators.AngriConv,
    ("angri", "small"): generators.AngriSmall,
}
CARD = "generator.json"


@dataclass(frozen=True)
class Blueprint:
    """All that rebuilding a generator takes, apart from its weights. `scale` is `Attack`'s."""

    method: str
    network: str
    scale: float | None
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]

    def build(self, precision: str = "float32") -> Attack:
        network = NETWORKS[self.method, self.network](len(self.classes))
        return Attack(network, self.scale, precision)

    def shapes(self) -> Any:
        return jax.eval_shape(lambda: self.build().init(jax.random.key(0), self.image_shape))


@dataclass(frozen=True, eq=False)
class Generator:
    """A trained generator. `weight` is w as training ended, and `curve` has a point per epoch."""

    blueprint: Blueprint
    params: Any
    weight: float
    curve: list[dict[str, float]]

    def perturb(self, images: np.ndarray, target: str | ArrayLike) -> np.ndarray:
        """uint8 images steered to a class, given by name or number, or to a number for each."""
        classes, shape = self.blueprint.classes, self.blueprint.image_shape
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.shape[1:] != shape or not len(images):
            raise InputError(
                f"this generator takes uint8 images of shape {('n', *shape)}, "
                f"not {images.dtype} of {images.shape}."
            )
        numbers = np.asarray(
            classes.index(target) if isinstance(target, str) and target in classes else target
        )
        if numbers.dtype.kind not in "iu" or not np.isin(numbers, range(len(classes))).all():
            raise InputError(
                f"the target must be a class's name, or numbers from 0 to {len(classes) - 1}."
            )
        targets = np.broadcast_to(numbers, len(images))
        return in_batches(_perturb(self.blueprint), self.params, images, targets)


def save(path: epath.Path, generator: Generator) -> None:
    card = dataclasses.asdict(generator.blueprint)
    card |= {"weight": generator.weight, "curve": generator.curve}
    saved.write(path, CARD, card, generator.params)


def is_sound(folder: epath.Path) -> bool:
    """Whether the folder holds a generator that can be read."""
    with contextlib.suppress(DamagedError):
        return (
            files.is_whole(folder / CARD)
            and files.is_whole(folder)
            and bool(load_generator(folder))
        )
    return False


@hosts.once
def load_generator(path: epath.PathLike) -> Generator:
    """Reads the generator of an `upset` or `angri` run, or one of a sweep's, under generators/."""
    path = epath.Path(path)
    cards = [path / CARD] if (path / CARD).exists() else sorted(path.glob(f"generators/*/{CARD}"))
    folders = [card.parent for card in cards if files.is_whole(card.parent)]
    if not folders:
        raise InputError(f"{path} holds no trained generator. Give an upset or angri run's folder.")
    if len(folders) > 1:
        raise InputError(
            f"{path} holds several generators. Give one of {', '.join(map(str, folders))}."
        )
    with saved.reading(folders[0], CARD) as card:
        sequences = tuple(card["classes"]), tuple(card["image_shape"])
        blueprint = Blueprint(card["method"], card["network"], card["scale"], *sequences)
        params = checkpoints.restore(folders[0] / "variables", blueprint.shapes())
        return Generator(blueprint, params, card["weight"], card["curve"])


@functools.cache
def _perturb(blueprint: Blueprint) -> Any:
    return blueprint.build().perturb
