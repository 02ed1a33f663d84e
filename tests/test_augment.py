import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from gtdp_jax.augment import RandomShift, shift

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("mirror", [False, True])
def test_shift_samples_bilinearly_with_the_fill_outside(mirror):
    image = np.random.default_rng(0).uniform(size=(5, 7, 2)).astype(np.float32)
    dx, dy, fill = 1.3, -2.6, (0.2, 0.9)
    rows, columns = np.mgrid[:5, :7]
    places = [rows + dy, 6 - (columns + dx) if mirror else columns + dx]
    expected = [
        map_coordinates(image[..., c], places, order=1, mode="grid-constant", cval=fill[c])
        for c in range(2)
    ]
    [actual] = shift(image[None], jnp.array([dx]), jnp.array([dy]), jnp.array([mirror]), fill)
    np.testing.assert_allclose(actual, np.stack(expected, -1), atol=1e-5)


def test_draws_are_uniform_within_four_pixels_and_mirror_half():
    images = jnp.zeros((2000, 32, 32, 1)).at[:, 16, 8].set(1)
    moved = np.asarray(RandomShift((0.0,))(jax.random.key(0), images))[..., 0]
    row, column = moved.sum(2) @ np.arange(32), moved.sum(1) @ np.arange(32)
    mirrored = column > 16
    assert 0.45 < mirrored.mean() < 0.55
    for offsets in row - 16, column - np.where(mirrored, 23, 8):
        quantiles = np.quantile(offsets, [0, 0.25, 0.5, 0.75, 1])
        np.testing.assert_allclose(quantiles, [-4, -2, 0, 2, 4], atol=0.25)
