"""A 3x3 convolution of each channel by itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import device
from .layers import taps, uniform_by_fan_in


class Depthwise(nn.Module):
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        kernel = self.param("kernel", uniform_by_fan_in(9), (3, 3, 1, channels)).astype(x.dtype)
        if device.platform() == "cpu":
            return _shifted_sum(x, kernel, self.stride)
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            window_strides=(self.stride, self.stride),
            padding=[(1, 1)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=channels,
        )


def _shifted_sum(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    weights = kernel.reshape(9, 1, 1, 1, -1)
    first, *rest = (tap * weights[place] for place, tap in enumerate(taps(x, 3, stride)))
    return sum(rest, first)
