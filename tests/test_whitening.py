import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from gtdp_jax import d_mul, per_sample_gradients
from gtdp_jax.poisoning import whitening
from gtdp_jax.poisoning.bases import aligned_bases
from gtdp_jax.poisoning.crafting import Crafter, aim
from tests.helpers import plain_mean_gradient, relative_error, smooth_net, smooth_problem

pytestmark = pytest.mark.numerical
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def problem():
    params, images, labels, _ = smooth_problem(count=40)
    measured = whitening.measure(KEY, Partial(smooth_net), params, images)
    return aim(smooth_net, params, images[:3], 2, whitening=measured), images, labels


@pytest.mark.parametrize("damping", [0.003, 1.0])
def test_products_go_through_the_inverse_fisher_matrix_where_that_is_known(damping):
    """A linear model at zero has the Fisher matrix E[x x'] (x) (diag(p) - p p'), with p uniform."""
    rng = np.random.default_rng(0)
    pixels = rng.normal(size=(4000, 4)) @ rng.normal(size=(4, 4)) + 2
    linear = Partial(lambda weights, images: images.reshape(len(images), -1) @ weights)
    images = jnp.float32(pixels.reshape(-1, 2, 2, 1))
    measured = whitening.measure(KEY, linear, jnp.zeros((4, 3)), images, damping)

    matrix = jax.vmap(lambda x: measured(x)[0].ravel())(jnp.eye(12).reshape(12, 4, 3))
    fisher = np.kron(pixels.T @ pixels / len(pixels), np.eye(3) / 3 - 1 / 9)
    ratios = np.linalg.eigvals(matrix @ matrix.T @ (np.eye(12) + fisher / damping))
    np.testing.assert_allclose(ratios.real, 1, atol=0.1)


def test_an_axis_too_long_to_rotate_is_still_scaled(monkeypatch):
    monkeypatch.setattr(whitening, "_LONGEST_AXIS", 3)
    linear = Partial(lambda weights, images: images.reshape(len(images), -1) @ weights)
    images = jnp.tile(jnp.array([0.0, 1, 2, 4]).reshape(1, 2, 2, 1), (8, 1, 1, 1))
    [rotation], [scale] = whitening.measure(KEY, linear, jnp.zeros((4, 2)), images, 0.5)
    assert list(rotation) == [2]
    np.testing.assert_allclose(scale[0].min(1) ** -2, [1, 2, 5, 17], rtol=1e-4)


def test_crafting_descends_the_distance_between_whitened_gradients(problem):
    surrogate, images, labels = problem

    def loss(images):
        gradient = plain_mean_gradient(smooth_net, surrogate.params, images, labels)
        return d_mul(*map(surrogate.whitening, (gradient, surrogate.target_gradient)))

    slope = jax.jit(Crafter(chunk_size=16).pixel_gradient)
    expected = jax.jit(jax.grad(loss))(images)
    assert relative_error(slope(KEY, [surrogate], images, labels)[0], expected) < 1e-3
    plain = surrogate._replace(whitening=None)
    assert relative_error(slope(KEY, [plain], images, labels)[0], expected) > 0.5


def test_bases_are_aligned_in_whitened_coordinates(problem):
    surrogate, images, _ = problem
    labels = np.full(len(images), 2)
    each = per_sample_gradients(smooth_net, surrogate.params, images, labels)
    target = surrogate.whitening(surrogate.target_gradient)
    products = jax.vmap(lambda g: optax.tree.vdot(surrogate.whitening(g), target))(each)
    chosen, plain = (
        aligned_bases([one], np.asarray(images), labels, 2, 10)
        for one in (surrogate, surrogate._replace(whitening=None))
    )
    np.testing.assert_array_equal(chosen, np.sort(np.argsort(-products)[:10]))
    assert set(chosen) != set(plain)
