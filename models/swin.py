"""Swin Transformer V2 Tiny (Liu et al., 2022), with patches of 2 and windows of 4."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .layers import dense, drop_path, uniform_by_fan_in

_WINDOW = 4
_HEAD_WIDTH = 32
_INIT = nn.initializers.normal(0.02)
_dense = functools.partial(dense, init=_INIT)


def _layer_norm(x: jax.Array, name: str) -> jax.Array:
    return nn.LayerNorm(epsilon=1e-5, dtype=x.dtype, name=name)(x)


def _pad(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), (0, -x.shape[2] % multiple), (0, 0)])


def _unit(x: jax.Array) -> jax.Array:
    """Scaled to length 1. Padding's keys are zero, and stay so, with finite derivatives."""
    square = jnp.square(x.astype(jnp.promote_types(x.dtype, jnp.float32))).sum(-1, keepdims=True)
    return (x * jax.lax.rsqrt(jnp.where(square == 0, 1, square))).astype(x.dtype)


def _windows(x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """`[n, rows, columns, width]` to `[n, windows, tokens, width]`."""
    n, rows, columns, width = x.shape
    x = x.reshape(n, rows // _WINDOW, _WINDOW, columns // _WINDOW, _WINDOW, width)
    return x.swapaxes(2, 3).reshape(n, -1, _WINDOW**2, width)


def _seam_mask(shape: tuple[int, ...], shifts: list[int]) -> np.ndarray:
    """`[windows, queries, keys]`: -100 between tokens that only the roll brought together."""
    down, across = (np.arange(size) >= size - by for size, by in zip(shape, shifts, strict=True))
    regions = np.asarray(_windows((2 * down[:, None] + across[None])[None, ..., None]))[0]
    return np.float32(-100) * (regions != regions.swapaxes(1, 2))


class _Attention(nn.Module):
    """Cosine attention within windows, which move by half their size if `shifted`."""

    shifted: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        n, rows, columns, width = x.shape
        heads = width // _HEAD_WIDTH
        # Padding after the projection gives what padding before it would, for less work.
        qkv = _pad(_dense(x, 3 * width, "qkv", use_bias=False), _WINDOW)
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * width,))
        qkv = (qkv + bias.at[width : 2 * width].set(0)[None, None, None]).astype(x.dtype)
        padded = qkv.shape[1:3]
        shifts = [_WINDOW // 2 if self.shifted and size > _WINDOW else 0 for size in padded]
        qkv = jnp.asarray(_windows(jnp.roll(qkv, [-by for by in shifts], (1, 2))))
        q, k, v = jnp.split(qkv.reshape(*qkv.shape[:3], 3 * heads, _HEAD_WIDTH), 3, axis=3)

        log_scale = self.param("log_scale", nn.initializers.constant(math.log(10)), (heads,))
        scale = jnp.exp(jnp.minimum(log_scale, math.log(100))).reshape(1, 1, heads, 1, 1)
        offsets = self._position_bias(heads)[None] + _seam_mask(padded, shifts)[:, None]
        scores = jnp.einsum("nwqhd,nwkhd->nwhqk", _unit(q), _unit(k)) * scale + offsets[None]
        y = jnp.einsum("nwhqk,nwkhd->nwqhd", nn.softmax(scores).astype(x.dtype), v)

        y = y.reshape(n, *(size // _WINDOW for size in padded), _WINDOW, _WINDOW, width)
        y = jnp.roll(y.swapaxes(2, 3).reshape(n, *padded, width), shifts, (1, 2))
        return _dense(y[:, :rows, :columns], width, "out")

    def _position_bias(self, heads: int) -> jax.Array:
        """`[heads, queries, keys]`: a small network's function of the log-spaced offsets."""
        places = np.indices((_WINDOW, _WINDOW)).reshape(2, -1).T
        offsets = 8 * (places[:, None] - places[None]) / (_WINDOW - 1)
        spaced = jnp.asarray(np.sign(offsets) * np.log2(1 + np.abs(offsets)) / 3)
        hidden = nn.relu(_dense(spaced, 512, "position_hidden"))
        bias = 16 * nn.sigmoid(_dense(hidden, heads, "position_out", use_bias=False))
        return bias.transpose(2, 0, 1)


class _Block(nn.Module):
    shifted: bool
    drop_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        y = _Attention(self.shifted, name="attention")(x)
        x = x + drop_path(_layer_norm(y, "norm1"), self.drop_rate, train)
        y = _dense(nn.gelu(_dense(x, 4 * width, "hidden"), approximate=False), width, "out")
        return x + drop_path(_layer_norm(y, "norm2"), self.drop_rate, train)


def _merge(x: jax.Array) -> jax.Array:
    """Each 2 x 2 block of tokens as one, column by column."""
    n, rows, columns, width = (x := _pad(x, 2)).shape
    x = x.reshape(n, rows // 2, 2, columns // 2, 2, width).transpose(0, 1, 3, 4, 2, 5)
    return x.reshape(n, rows // 2, columns // 2, 4 * width)


class SwinV2(nn.Module):
    width: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    drop_rate: float = 0.2  # Of the last block; it rises from 0.

    head_init = staticmethod(_INIT)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        init = uniform_by_fan_in(4 * x.shape[-1])
        patches = nn.Conv(
            self.width, (2, 2), 2, "VALID", dtype=x.dtype, kernel_init=init, bias_init=init,
            name="stem_conv",
        )  # fmt: skip
        x = _layer_norm(patches(x), "stem_norm")
        rates = iter(np.linspace(0, self.drop_rate, sum(self.depths)).tolist())
        for stage, depth in enumerate(self.depths):
            if stage > 0:
                x = _dense(_merge(x), self.width << stage, f"stage{stage}_merge", use_bias=False)
                x = _layer_norm(x, f"stage{stage}_merge_norm")
            for block in range(depth):
                x = _Block(block % 2 == 1, next(rates), name=f"stage{stage}_block{block}")(x, train)
        return _layer_norm(x, "head_norm").mean((1, 2))
