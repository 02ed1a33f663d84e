"""3x3 convolution with a quarter of the multiplications, for CPUs (Winograd's F(4x4, 3x3)).

cuDNN has this algorithm built in; XLA's CPU backend does not. Each of its three transforms is
written here as one matrix product, which keeps compilation short and lets JAX derive equally cheap
gradients. In float32 it differs from the direct sum by about 2e-6 of the output's norm.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from . import device

# Where the polynomials are evaluated, beside infinity. These round better than 0, +-1, +-2.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


def is_faster(x: jax.Array, kernel: jax.Array) -> bool:
    """Whether the saved multiplications outweigh the transforms, which move more memory."""
    rows, columns, inputs, outputs = kernel.shape
    mesh = jax.sharding.get_abstract_mesh()
    return (
        all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)  # XLA cannot split the gather below.
        and device.platform() == "cpu"
        and x.dtype != jnp.bfloat16
        and (rows, columns) == (3, 3)
        and inputs * outputs >= 64 * 64
    )


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`[n, height, width, in]` with `[3, 3, in, out]`, at stride 1, padded by one zero."""
    n, height, width, inputs = x.shape
    outputs = kernel.shape[-1]
    tile = 4 if max(height, width) > 2 else 2
    rows, columns = -(-height // tile), -(-width // tile)
    from_patches, from_kernel, to_tiles = (m.astype(x.dtype) for m in _transforms(tile))
    points = len(from_patches)

    x = jnp.pad(x, [(0, 0), (1, rows * tile + 1 - height), (1, columns * tile + 1 - width), (0, 0)])
    patches = x.reshape(-1, inputs).at[_patch_pixels(x.shape, tile)].get(mode="promise_in_bounds")
    products = jnp.matmul(
        (from_patches @ patches.reshape(points, -1)).reshape(points, -1, inputs),
        (from_kernel @ kernel.reshape(9, -1)).reshape(points, inputs, outputs),
    )
    tiles = (to_tiles @ products.reshape(points, -1)).reshape(tile, tile, n, rows, columns, outputs)
    y = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(n, rows * tile, columns * tile, outputs)
    return y[:, :height, :width]


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, ...]:
    """Toom-Cook's three matrices in one dimension, each squared up to two."""

    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile).T
    return tuple(np.kron(matrix, matrix) for matrix in matrices)


def _patch_pixels(padded_shape: tuple[int, ...], tile: int) -> np.ndarray:
    """Flat pixel numbers of the overlapping patches, ordered by place in the patch, then patch."""
    pixels = np.arange(np.prod(padded_shape[:3]), dtype=np.int32).reshape(padded_shape[:3])
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (tile + 2, tile + 2), axis=(1, 2))
    return windows[:, ::tile, ::tile].transpose(3, 4, 0, 1, 2).ravel()
