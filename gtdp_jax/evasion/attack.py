"""From a generator's output to a perturbed image."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gtdp_jax.training import PyTree, to_float


@dataclass(frozen=True)
class Attack:
    """Pure functions of a generator's parameters. Images are uint8, or floats in [0, 1].

    Attributes:
        generator: `(images in [-1, 1], targets) -> values in [-1, 1]`, as in `models.generators`.
        scale: s of equation 3, which adds s times the output to the image. Twice epsilon makes it
            an L-infinity bound. With None the output is the image itself, as in ANGRI.
        dtype: the type that the generator computes in.
    """

    generator: nn.Module
    scale: float | None = 2.0
    dtype: Any = "float32"

    def init(self, key: jax.Array, image_shape: tuple[int, ...]) -> PyTree:
        images = jnp.zeros((1, *image_shape), self.dtype)
        return self.generator.init(key, images, jnp.zeros(1, int))["params"]

    def apply(
        self, params: PyTree, images: ArrayLike, targets: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """The perturbed images, as floats in [0, 1], and the generator's own output."""
        x = 2 * to_float(images) - 1
        targets = jnp.broadcast_to(jnp.asarray(targets), len(x))
        output: Any = self.generator.apply({"params": params}, x.astype(self.dtype), targets)
        perturbed = output if self.scale is None else jnp.clip(x + self.scale * output, -1, 1)
        return (perturbed + 1) / 2, output

    def perturb(self, params: PyTree, images: ArrayLike, targets: ArrayLike) -> jax.Array:
        """The uint8 images to save."""
        return to_levels(self.apply(params, images, targets)[0])


def to_levels(images: jax.Array) -> jax.Array:
    return jnp.round(255 * images).astype(jnp.uint8)
