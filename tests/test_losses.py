"""The library's contract: distances, gradients and the matching loss."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gtdp_jax import (
    backend,
    d_add,
    d_cos,
    d_ed,
    d_mul,
    matching_loss,
    mean_gradient,
    per_sample_gradients,
    reduce_per_sample_gradients,
)
from tests.helpers import plain_mean_gradient, relative_error, smooth_net, smooth_problem

pytestmark = pytest.mark.numerical
DISTANCES = [d_cos, d_ed, d_add, d_mul]
chunked = pytest.mark.parametrize("chunk_size", [None, 3])


def plain_loss(apply_fn, params, images, labels, target):
    return d_mul(plain_mean_gradient(apply_fn, params, images, labels), target)


def test_distances_follow_the_equations_on_any_pytree():
    p, t = np.random.default_rng(0).normal(size=(2, 7)).astype(np.float32)
    cos, ed = 1 - p @ t / np.linalg.norm(p) / np.linalg.norm(t), np.sum((p - t) ** 2)
    trees = [{"a": v[:4].reshape(2, 2), "b": (v[4:6], v[6])} for v in (p, t)]
    expected = [cos, ed, np.sqrt(ed) / np.linalg.norm(t) + cos, ed * cos]
    np.testing.assert_allclose([d(*trees) for d in DISTANCES], expected, rtol=1e-5)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_distances_have_finite_slopes_at_zero_and_at_a_match(distance, scale):
    target = jnp.array([3.0, 4.0])
    assert np.isfinite(jax.grad(distance)(scale * target, target)).all()


def test_distances_sum_bfloat16_in_float32():
    ones = jnp.ones(1001, jnp.bfloat16)
    assert d_ed(ones, 0 * ones) == 1001


@pytest.mark.parametrize("distance", DISTANCES)
def test_pixel_gradient_matches_finite_differences(distance):
    with jax.enable_x64():
        params, images, labels, target = smooth_problem()
        loss = jax.jit(lambda x: matching_loss(smooth_net, params, x, labels, target, distance))
        gradient = jax.grad(loss)(images)
        for direction in np.random.default_rng(1).normal(size=(3, *images.shape)):
            slope = (loss(images + 1e-5 * direction) - loss(images - 1e-5 * direction)) / 2e-5
            np.testing.assert_allclose(jnp.vdot(gradient, direction), slope, rtol=1e-6)


@pytest.mark.parametrize("chunk_size", [None, 1, 3, 100])
def test_every_first_derivative_matches_plain_autodiff(chunk_size):
    params, images, labels, target = smooth_problem()

    def derivatives(loss):
        def total(params, images, target, closed_over):
            return loss(lambda p, x: closed_over * smooth_net(p, x), params, images, labels, target)

        return jax.jit(jax.value_and_grad(total, range(4)))(params, images, target, 1.5)

    value, ours = derivatives(functools.partial(matching_loss, chunk_size=chunk_size))
    expected_value, expected = derivatives(plain_loss)
    for pair in zip((value, *ours), (expected_value, *expected), strict=True):
        assert relative_error(*pair) < 1e-5


@chunked
def test_second_derivatives_match_plain_autodiff(chunk_size):
    params, images, labels, target = smooth_problem()

    def derivatives(loss):
        slope = jax.grad(lambda p, x: loss(smooth_net, p, x, labels, target), 1)
        reverse = jax.grad(lambda p, x: jnp.sum(slope(p, x) ** 2), (0, 1))(params, images)
        return *reverse, jax.jvp(slope, (params, images), (target, images))[1]

    ours = jax.jit(lambda: derivatives(functools.partial(matching_loss, chunk_size=chunk_size)))()
    for pair in zip(ours, jax.jit(lambda: derivatives(plain_loss))(), strict=True):
        assert relative_error(*pair) < 1e-4


def test_forward_mode_raises():
    params, images, labels, target = smooth_problem()
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: matching_loss(smooth_net, params, x, labels, target), [images], [images])


@chunked
def test_vmap_over_models_poisons_and_closed_over_values(chunk_size):
    problems = [(*smooth_problem(seed=seed), 1.0 + seed) for seed in range(2)]

    def slope(loss, params, images, labels, target, scale):
        return jax.grad(loss, 2)(
            lambda p, x: scale * smooth_net(p, x), params, images, labels, target
        )

    ours = functools.partial(slope, functools.partial(matching_loss, chunk_size=chunk_size))
    batched = jax.jit(jax.vmap(ours))(*jax.tree.map(lambda *x: jnp.array(x), *problems))
    plain = jax.jit(functools.partial(slope, plain_loss))
    assert relative_error(batched, [plain(*problem) for problem in problems]) < 1e-5


@chunked
def test_grad_outside_jit_with_a_model_passed_as_an_argument(chunk_size):
    params, images, labels, target = smooth_problem()
    apply_fn = jax.tree_util.Partial(lambda k, p, x: smooth_net(p, x)[:, k], jnp.arange(5)[::-1])
    loss = jax.jit(functools.partial(matching_loss, chunk_size=chunk_size))
    arguments = apply_fn, params, images, labels, target
    assert relative_error(jax.grad(loss, 2)(*arguments), jax.grad(plain_loss, 2)(*arguments)) < 1e-5


def test_per_sample_gradients_are_each_images_own():
    params, images, labels, _ = smooth_problem()
    gradients = per_sample_gradients(smooth_net, params, images, labels)
    third = plain_mean_gradient(smooth_net, params, images[2:3], labels[2:3])
    assert relative_error(jax.tree.map(lambda g: g[2], gradients), third) < 1e-5
    mean = jax.tree.map(lambda g: g.mean(0), gradients)
    assert relative_error(mean, mean_gradient(smooth_net, params, images, labels)) < 1e-5


def test_per_sample_gradients_reduce_in_chunks():
    problem = (smooth_net, *smooth_problem()[:3])
    gradients = per_sample_gradients(*problem)

    def unit(gradient):
        return optax.tree.scale(1 / optax.tree.norm(gradient), gradient)

    mean = jax.tree.map(lambda g: g.mean(0), jax.vmap(unit)(gradients))
    assert relative_error(reduce_per_sample_gradients(unit, *problem, chunk_size=3), mean) < 1e-5
    norms = reduce_per_sample_gradients(optax.tree.norm, *problem, chunk_size=3, stack=True)
    assert relative_error(norms, jax.vmap(optax.tree.norm)(gradients)) < 1e-5


def test_chunk_size_sets_the_memory():
    def wide(params, images):
        return jnp.tanh(jnp.tanh(images @ params[0]) @ params[1])

    def scratch_bytes(count, chunk_size):
        params = jnp.ones((4, 2048)), jnp.ones((2048, 3))
        slope = jax.grad(lambda x, p: matching_loss(wide, p, x, 0, p, chunk_size=chunk_size))
        compiled = jax.jit(slope).lower(jnp.ones((count, 4)), params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(5000, 100) < 1.2 * scratch_bytes(500, 100)
    assert scratch_bytes(5000, None) > 5 * scratch_bytes(5000, 100)


def test_mistaken_inputs_are_named():
    params, images, labels, _ = smooth_problem()
    with pytest.raises(TypeError, match="divide by 255"):
        mean_gradient(smooth_net, params, images.astype(jnp.uint8), labels)
    with pytest.raises(ValueError, match="7 images and labels of shape"):
        mean_gradient(smooth_net, params, images, labels[:3])
    with pytest.raises(ValueError, match="chunk_size"):
        mean_gradient(smooth_net, params, images, labels, chunk_size=0)


def test_compiler_options_leave_out_what_xla_does_not_know(monkeypatch):
    options = {"xla_no_such_option": True, "xla_embed_ir_in_executable": False}
    monkeypatch.setitem(backend._OPTIONS, jax.default_backend(), options)
    assert backend.compiler_options() == {"xla_embed_ir_in_executable": False}


def test_importing_changes_no_setting_and_starts_no_backend():
    script = (
        "import jax, jax._src.xla_bridge as bridge; before = dict(jax.config.values)\n"
        "from gtdp_jax import *; import gtdp_jax.models, gtdp_jax.poisoning.search\n"
        "assert all(jax.config.values[name] == value for name, value in before.items())\n"
        "assert not bridge.backends_are_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
