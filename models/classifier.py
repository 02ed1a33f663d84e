"""What all the classifiers share: normalisation in front, and one dense layer behind."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .layers import dense


class Classifier(nn.Module):
    """Images in [0, 1], `[n, height, width, channels]`, to logits in float32.

    Attributes:
        body: `(normalised images, train) -> [n, features]`, computing in its input's type. It may
            have a `head_init`, for the dense layer's weights.
        mean, std: per channel. The defaults are the paper's for CIFAR-10, whose divisor is the
            deviation of the per-image means: about half the usual one.
        dtype: the type that the body computes in. Weights, statistics and the head stay float32.
    """

    body: nn.Module
    num_classes: int = 10
    mean: tuple[float, ...] = (0.4914, 0.4822, 0.4465)
    std: tuple[float, ...] = (0.1284, 0.1258, 0.1533)
    dtype: Any = "float32"

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise TypeError(f"images must be floats in [0, 1], not {images.dtype}: divide by 255")
        mean, std = (jnp.array(x).reshape(1, 1, 1, -1) for x in (self.mean, self.std))
        features = self.body(((images - mean) / std).astype(self.dtype), train)
        wide = features.astype(jnp.promote_types(features.dtype, jnp.float32))
        return dense(wide, self.num_classes, "head", init=getattr(self.body, "head_init", None))
