import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gtdp_jax import backend, matching_loss, mean_gradient, models, training
from gtdp_jax.models import layers, winograd
from gtdp_jax.models.batch_norm import BatchNorm
from gtdp_jax.models.depthwise import Depthwise
from gtdp_jax.tasks import catalog, settings
from tests.helpers import random_variables, relative_error

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("convnet64", 1_131_530),
        ("vgg11", 9_231_114),
        ("resnet18", 11_173_962),
        ("mobilenet_v2", 2_296_922),
        ("levit384", 37_586_862),
        ("swin_v2", 27_586_804),
        ("resnet18_224", 11_689_512),
    ],
)
def test_parameter_counts_are_the_authors(name, count):
    model = models.Classifier(catalog.MODELS[name].body, 1000 if name == "resnet18_224" else 10)
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.MODELS)
def test_the_pixel_gradient_agrees_with_finite_differences(name):
    model = models.Classifier(catalog.MODELS[name].body, dtype="float64")
    rng = np.random.default_rng(0)
    images, direction = rng.uniform(size=(2, 2, 32, 32, 3))
    with jax.enable_x64():
        network = training.as_function(model, jax.tree.map(np.float64, random_variables(model)))
        slope = backend.jit(jax.value_and_grad(matching_loss, 2))
        (_, gradient), (above, _), (below, _) = (
            slope(*network, images + step * direction, 3, optax.tree.scale(1e-3, network[1]))
            for step in (0, 1e-8, -1e-8)  # Too short to cross a ReLU's kink.
        )
        assert abs((above - below) / 2e-8 / np.vdot(gradient, direction) - 1) < 1e-3


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_equals_grouped_convolution(stride):
    x = jnp.array(np.random.default_rng(0).normal(size=(2, 7, 6, 5)))
    grouped = nn.Conv(5, (3, 3), stride, 1, feature_group_count=5, use_bias=False)
    expected, variables = grouped.init_with_output(jax.random.key(0), x)
    assert relative_error(Depthwise(stride).apply(variables, x), expected) < 1e-6


def test_drop_path_drops_whole_images_in_training_only():
    class Dropped(nn.Module):
        @nn.compact
        def __call__(self, train):
            return layers.drop_path(jnp.ones((1000, 2, 3)), 0.2, train)

    kept = Dropped().apply({}, True, rngs={"dropout": jax.random.key(0)}).reshape(1000, 6)
    assert (kept == kept[:, :1]).all() and set(np.unique(kept)) == {0, 1.25}
    assert abs(kept.mean() - 1) < 0.05 and (Dropped().apply({}, False) == 1).all()


def test_every_model_name_has_a_model():
    assert set(settings.MODELS) == set(catalog.MODELS)


def test_initial_weights_are_pytorchs():
    params = layers.Conv(512, use_bias=True).init(jax.random.key(0), jnp.ones((1, 2, 2, 4)))[
        "params"
    ]
    for leaf in params.values():  # Uniform within 1 / sqrt(36).
        assert 0.16 < np.abs(leaf).max() <= 1 / 6
    resnet = models.ResNet18(width=16)
    stem = jax.jit(
        lambda key: resnet.init(key, jnp.ones((1, 8, 8, 32)), False)["params"]["stem_conv"]
    )
    np.testing.assert_allclose(stem(jax.random.key(0))["kernel"].std(), (2 / 144) ** 0.5, rtol=0.05)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (4, 4), (10, 7)])
def test_winograd_equals_direct_convolution(size):
    rng = np.random.default_rng(0)
    x, kernel, dy = (
        jnp.array(rng.normal(size=s)) for s in [(2, *size, 5), (3, 3, 5, 6), (2, *size, 6)]
    )

    def direct(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    def with_gradients(convolve):
        y, pull_back = jax.vjp(convolve, x, kernel)
        return y, *pull_back(dy)

    ours, expected = backend.jit(lambda: [with_gradients(f) for f in (winograd.convolve, direct)])()
    for pair in zip(ours, expected, strict=True):
        assert relative_error(*pair) < 1e-5


@pytest.mark.parametrize("train", [False, True])
def test_batch_norm_equals_flaxs(train):
    rng = np.random.default_rng(0)
    x, dy = jnp.array(rng.normal(1, 2, (2, 4, 2, 4, 3)))
    scale, bias, mean, var = jnp.array(rng.uniform(0.5, 2, (4, 3)))
    params, stats = {"scale": scale, "bias": bias}, {"mean": mean, "var": var}

    def with_gradients(module, *arguments):
        def apply(params, x):
            variables = {"params": params, "batch_stats": stats}
            return module.apply(variables, x, *arguments, mutable="batch_stats")

        y, pull_back, updated = jax.vjp(apply, params, x, has_aux=True)
        return (y, *pull_back(dy)), updated["batch_stats"]

    ours, updated = with_gradients(BatchNorm(), train)
    for pair in zip(ours, with_gradients(nn.BatchNorm(not train))[0], strict=True):
        assert relative_error(*pair) < 1e-5
    rows = np.reshape(x, (-1, 3))
    moved = {"mean": 0.9 * mean + 0.1 * rows.mean(0), "var": 0.9 * var + 0.1 * rows.var(0, ddof=1)}
    assert relative_error(updated, moved if train else stats) < 1e-5


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (3, 3, 0), (3, 2, 1), (2, 1, 0)]
)
def test_max_pool_equals_flaxs(size, stride, padding):
    x = jnp.array(np.random.default_rng(0).normal(size=(2, 10, 8, 3)))
    ours, pull_back = jax.vjp(lambda x: layers.max_pool(x, size, stride, padding), x)
    expected, expected_back = jax.vjp(
        lambda x: nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2), x
    )
    np.testing.assert_array_equal(ours, expected)
    np.testing.assert_allclose(pull_back(ours), expected_back(ours), rtol=1e-6)


def test_bfloat16_keeps_float32_outside_and_most_pixel_gradient_signs():
    images = jnp.array(np.random.default_rng(0).uniform(size=(8, 32, 32, 3)))

    def slope(dtype):
        model = models.Classifier(models.SmallNet(), dtype=dtype)
        network = training.as_function(model, random_variables(model))
        assert jax.eval_shape(*network, images).dtype == jnp.float32
        target = mean_gradient(*network, images[:2], 1)
        return jax.grad(matching_loss, 2)(*network, images[2:], 1, target)

    narrow, wide = backend.jit(lambda: [slope("bfloat16"), slope("float32")])()
    assert narrow.dtype == jnp.float32
    assert 0.85 < np.mean(np.sign(narrow) == np.sign(wide)) < 1
