"""LeViT-384 (Graham et al., 2021), without its distillation head.

Tokens stay on their grid, `[n, rows, columns, width]`. A 32-pixel image has 2 x 2 of them.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .batch_norm import BatchNorm
from .layers import Conv, dense, drop_path

_KEY_WIDTH = 32


class _DenseNorm(nn.Module):
    features: int
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = dense(x, self.features, "dense", use_bias=False)
        return BatchNorm(self.initial_scale, name="norm")(x, train)


class _Attention(nn.Module):
    """With `shrink`, only every second row and column asks a query, of values twice as wide."""

    width: int
    heads: int
    shrink: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        n, rows, columns, _ = x.shape
        stride, value_width = (2, 4 * _KEY_WIDTH) if self.shrink else (1, 2 * _KEY_WIDTH)
        asking = x[:, ::stride, ::stride]

        def project(x: jax.Array, per_head: int, name: str) -> jax.Array:
            x = _DenseNorm(self.heads * per_head, name=name)(x, train)
            return x.reshape(n, -1, self.heads, per_head)

        if self.shrink:
            q = project(asking, _KEY_WIDTH, "q")
            k, v = jnp.split(project(x, _KEY_WIDTH + value_width, "kv"), [_KEY_WIDTH], axis=-1)
        else:
            qkv = project(x, 2 * _KEY_WIDTH + value_width, "qkv")
            q, k, v = jnp.split(qkv, [_KEY_WIDTH, 2 * _KEY_WIDTH], axis=-1)

        bias = self.param("offset_bias", nn.initializers.zeros, (rows * columns, self.heads))
        if rows * columns > 1:  # A lone token attends to itself, whatever its query.
            scores = jnp.einsum("nqhd,nkhd->nqkh", q, k) * _KEY_WIDTH**-0.5
            weights = nn.softmax(scores + bias[_offsets(rows, columns, stride)][None], axis=2)
            v = jnp.einsum("nqkh,nkhd->nqhd", weights.astype(x.dtype), v)
        v = nn.hard_swish(v.reshape(*asking.shape[:3], -1))
        return _DenseNorm(self.width, initial_scale=float(self.shrink), name="out")(v, train)


def _offsets(rows: int, columns: int, stride: int) -> np.ndarray:
    """`[queries, keys]`: a number for each absolute offset in rows and columns."""
    grid = np.indices((rows, columns))
    queries, keys = grid[:, ::stride, ::stride].reshape(2, -1, 1), grid.reshape(2, 1, -1)
    down, across = np.abs(queries - keys)
    return down * columns + across


class _Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        x = nn.hard_swish(_DenseNorm(2 * width, name="hidden")(x, train))
        return _DenseNorm(width, initial_scale=0.0, name="out")(x, train)


class LeViT384(nn.Module):
    widths: tuple[int, ...] = (384, 512, 768)
    heads: tuple[int, ...] = (6, 9, 12)
    depth: int = 4
    drop_rate: float = 0.1

    head_init = staticmethod(nn.initializers.normal(0.02))

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def residual(branch: nn.Module, x: jax.Array) -> jax.Array:
            return x + drop_path(branch(x, train), self.drop_rate, train)

        for number in 1, 2, 3, 4:
            x = Conv(self.widths[0] >> (4 - number), stride=2, name=f"stem_conv{number}")(x)
            x = BatchNorm(name=f"stem_norm{number}")(x, train)
            x = nn.hard_swish(x) if number < 4 else x
        for stage, (width, heads) in enumerate(zip(self.widths, self.heads, strict=True)):
            if stage > 0:
                name = f"stage{stage}_shrink"
                shrink = _Attention(
                    width, x.shape[-1] // _KEY_WIDTH, True, name=f"{name}_attention"
                )
                x = residual(_Mlp(name=f"{name}_mlp"), shrink(x, train))
            for block in range(self.depth):
                name = f"stage{stage}_block{block}"
                x = residual(_Attention(width, heads, name=f"{name}_attention"), x)
                x = residual(_Mlp(name=f"{name}_mlp"), x)
        return BatchNorm(name="head_norm")(x.mean((1, 2)), train)
