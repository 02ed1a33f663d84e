"""Layers with PyTorch's conventions. Each computes in its input's type and stores float32."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from . import winograd


def uniform_by_fan_in(fan_in: int) -> Initializer:
    """PyTorch's default, for weights and biases alike."""

    def init(key: jax.Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> jax.Array:
        return jax.random.uniform(key, shape, dtype or jnp.float32, -1, 1) * fan_in**-0.5

    return init


class Conv(nn.Module):
    """A square convolution padded by `size // 2` on every side, which at stride 2 is not `SAME`."""

    features: int
    size: int = 3
    stride: int = 1
    use_bias: bool = False
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        default = uniform_by_fan_in(self.size**2 * x.shape[-1])
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init or default, shape).astype(x.dtype)
        if self.stride == 1 and winograd.is_faster(x, kernel):
            x = winograd.convolve(x, kernel)
        else:
            x = jax.lax.conv_general_dilated(
                x,
                kernel,
                window_strides=(self.stride, self.stride),
                padding=[(self.size // 2, self.size // 2)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
        if self.use_bias:
            bias = self.param("bias", default, (self.features,))
            x = (x + bias[None, None, None]).astype(x.dtype)
        return x


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """The maximum of each whole `size` x `size` block. Ties share the gradient.

    A reshape, because its derivatives are much faster than those of `nn.max_pool`.
    """
    n, height, width, channels = x.shape
    rows, columns = height // size, width // size
    blocks = x[:, : rows * size, : columns * size].reshape(n, rows, size, columns, size, channels)
    return blocks.max((2, 4))
