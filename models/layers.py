"""Layers with PyTorch's conventions. Each computes in its input's type and stores float32."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from . import winograd

HE = nn.initializers.he_uniform()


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
    padded: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        default = uniform_by_fan_in(self.size**2 * x.shape[-1])
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init or default, shape).astype(x.dtype)
        padding = self.size // 2 if self.padded else 0
        if min(x.shape[1:3]) + 2 * padding < self.size:
            raise ValueError("the images are too small for its convolutions")
        if self.size == self.stride == 1:
            x = x @ kernel[0, 0]
        elif self.stride == 1 and winograd.is_faster(x, kernel):
            x = winograd.convolve(x, kernel)
            x = x if self.padded else x[:, 1:-1, 1:-1]
        else:
            x = jax.lax.conv_general_dilated(
                x,
                kernel,
                window_strides=(self.stride, self.stride),
                padding=[(padding, padding)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
        if self.use_bias:
            bias = self.param("bias", default, (self.features,))
            x = (x + bias[None, None, None]).astype(x.dtype)
        return x


def dense(
    x: jax.Array,
    features: int,
    name: str,
    *,
    use_bias: bool = True,
    init: Initializer | None = None,
) -> jax.Array:
    """A dense layer of the calling module. Given its own `init`, the bias starts at zero."""
    default = uniform_by_fan_in(x.shape[-1])
    bias_init = default if init is None else nn.initializers.zeros
    return nn.Dense(
        features, use_bias, x.dtype, kernel_init=init or default, bias_init=bias_init, name=name
    )(x)


def leaky(x: jax.Array) -> jax.Array:
    return nn.leaky_relu(x, 0.2)


def drop_path(x: jax.Array, rate: float, train: bool) -> jax.Array:
    """Stochastic depth: in training, each image loses the whole of `x` with probability `rate`."""
    return nn.Dropout(rate, broadcast_dims=range(1, x.ndim))(x, deterministic=not train)


def taps(x: jax.Array, size: int, stride: int) -> list[jax.Array]:
    """For each place in a sliding window, row by row, the pixels that pass through it.

    It avoids strided slices, whose gradients take thirty times as long on a CPU.
    """
    n, height, width, channels = x.shape
    rows, columns = (height - size) // stride + 1, (width - size) // stride + 1
    x = jnp.pad(x, [(0, 0), (0, -height % stride), (0, -width % stride), (0, 0)])
    x = x.reshape(n, x.shape[1] // stride, stride, -1, stride, channels)
    phases = {(i, j): x[:, :, i, :, j] for i in range(stride) for j in range(stride)}
    places = [divmod(offset, stride) for offset in range(size)]
    return [
        phases[i, j][:, top : top + rows, left : left + columns]
        for top, i in places
        for left, j in places
    ]


def max_pool(x: jax.Array, size: int, stride: int | None = None, padding: int = 0) -> jax.Array:
    """The maximum of each whole `size` x `size` window. Ties share the gradient.

    Reshapes and slices, because their derivatives are much faster than those of `nn.max_pool`.
    """
    if padding:
        x = jnp.pad(x, [(0, 0), *[(padding, padding)] * 2, (0, 0)], constant_values=-jnp.inf)
    n, height, width, channels = x.shape
    if min(height, width) < size:
        raise ValueError("the images are too small for its pooling")
    if stride is not None and stride != size:
        return functools.reduce(jnp.maximum, taps(x, size, stride))
    rows, columns = height // size, width // size
    blocks = x[:, : rows * size, : columns * size].reshape(n, rows, size, columns, size, channels)
    return blocks.max((2, 4))
