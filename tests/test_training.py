import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtdp_jax import backend, models, training
from gtdp_jax.augment import RandomShift
from gtdp_jax.data_pipelines import shapes
from gtdp_jax.training import Recipe, Trainer
from tests.helpers import plain_mean_gradient, relative_error

pytestmark = pytest.mark.numerical
KEY = jax.random.key(0)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Conv(3, images.shape[1:3], padding="VALID")(images)[:, 0, 0]


def data(count):
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(count, 4, 4, 2), dtype=np.uint8), rng.integers(3, size=count)


def last(run):
    return list(map(jax.device_get, run))[-1]


def test_the_papers_schedule():
    assert Trainer(Linear(), Recipe(), (50_000, 32, 32, 3)).steps == 15_640
    schedule = Recipe().schedule(50_000)
    rates = [schedule(epoch * 391 + offset) for epoch in (14, 24, 35) for offset in (-1, 0)]
    np.testing.assert_allclose(rates, [0.1, 0.01, 0.01, 1e-3, 1e-3, 1e-4], rtol=1e-5)


def test_steps_are_nesterov_sgd_with_decay_on_every_parameter():
    images, labels = data(6)
    trainer = Trainer(Linear(), Recipe(0.1, 6, epochs=10, weight_decay=0.1), images.shape)
    state = trainer.init(KEY)
    apply_fn, params = training.as_function(trainer.model, state.variables)
    velocity = jax.tree.map(jnp.zeros_like, params)
    for _ in range(3):
        state = trainer.step(KEY, state, images, labels)
        gradient = plain_mean_gradient(apply_fn, params, images / np.float32(255), labels)
        gradient = jax.tree.map(lambda g, p: g + 0.1 * p, gradient, params)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradient)
        params = jax.tree.map(lambda p, g, v: p - 0.1 * (g + 0.9 * v), params, gradient, velocity)
    assert relative_error(state.variables["params"], params) < 1e-5


def test_each_epoch_sees_every_image_once_with_the_short_batch():
    images, labels = data(11)
    trainer = Trainer(Linear(), Recipe(0.0, 4, epochs=2), images.shape)
    done, [state] = last(trainer.run([KEY], images, labels))
    logits = training.predict(trainer.model, state.variables, images)
    loss = -jax.nn.log_softmax(logits)[np.arange(11), labels].mean()
    assert done == 6
    np.testing.assert_allclose(state.loss, [loss, loss], rtol=1e-5)


def test_an_epoch_in_one_call_and_side_by_side_equals_step_by_step(monkeypatch):
    images, labels = data(14)
    trainer = Trainer(Linear(), Recipe(0.1, 4, epochs=2), images.shape, RandomShift((0.5, 0.5), 1))
    keys = list(jax.random.split(KEY))
    monkeypatch.setattr(backend, "on_cpu", lambda: True)
    alone = [trainer.fit(key, images, labels) for key in keys]
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    stops = list(map(jax.device_get, trainer.run(keys, images, labels)))
    assert [(done, states[1].step) for done, states in stops] == [(n, n) for n in (3, 4, 7, 8)]
    assert relative_error([state.variables for state in stops[-1][1]], alone) < 1e-5
    assert relative_error(*alone) > 0.1


def test_the_small_network_learns():
    dataset = shapes.load(1024, 200)
    model = models.Classifier(models.SmallNet(), mean=dataset.mean, std=dataset.std)
    trainer = Trainer(model, Recipe(0.05, 64, epochs=6, drops=None), dataset.train.images.shape)
    logits = training.predict(model, trainer.fit(KEY, *dataset.train), dataset.test.images)
    assert np.mean(logits.argmax(-1) == dataset.test.labels) > 0.4
