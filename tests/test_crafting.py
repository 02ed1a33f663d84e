import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gtdp_jax import d_ed, d_mul, matching_loss, per_sample_gradients
from gtdp_jax.augment import RandomShift
from gtdp_jax.poisoning import bases as selection
from gtdp_jax.poisoning.crafting import Crafter, aim, strong
from gtdp_jax.poisoning.search import Search
from tests.helpers import smooth_net, smooth_problem

pytestmark = pytest.mark.numerical
KEY = jax.random.key(0)
BASES = np.random.default_rng(0).integers(64, 192, size=(6, 4, 4, 3), dtype=np.uint8)
LABELS = np.full(6, 2)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def surrogate(seed=0):
    params, views, _, _ = smooth_problem(seed=seed)
    return aim(smooth_net, params, views, 2)


@seeded
@given(
    bases=arrays(np.uint8, BASES.shape, elements=st.sampled_from([0, 1, 7, 128, 250, 255])),
    epsilon=st.sampled_from([1, 7.6, 16, 255]),
    seed=st.integers(0, 99),
)
def test_poisons_keep_the_bound_and_the_range_after_rounding(bases, epsilon, seed):
    crafter = Crafter(epsilon / 255, learning_rate=0.5, steps=3, augment=RandomShift((0.5,) * 3, 1))
    run = Search(crafter, retrains=0).run(
        jax.random.key(seed), lambda *_: [surrogate()], bases, LABELS
    )
    for _, state in run:
        pixels = bases / 255 + np.asarray(state.craft.delta)
        assert pixels.min() > -1e-6 and pixels.max() < 1 + 1e-6
        assert np.abs(state.craft.delta).max() <= epsilon / 255 + 1e-7
    assert state.best.dtype == np.uint8
    assert 0 < np.abs(np.asarray(state.best, int) - bases).max() <= epsilon


@seeded
@given(
    labels=arrays(np.int32, 40, elements=st.integers(0, 2)), seed=st.integers(0, 99), data=st.data()
)
def test_only_the_budget_changes_and_only_in_the_adversarial_class(labels, seed, data):
    count = data.draw(st.integers(0, int((labels == labels[0]).sum())))
    indices = selection.random_bases(np.random.default_rng(seed), labels, labels[0], count)
    images = np.zeros((40, 2), np.uint8)
    changed = selection.substitute(images, indices, np.ones((count, 2), np.uint8)).any(1)
    assert changed.sum() == count and (labels[changed] == labels[0]).all()
    assert not images.any()


@pytest.mark.parametrize(
    ("budget", "size", "count"), [(0.01, 50_000, 500), (0.07, 100, 7), (0.01, 150, 2)]
)
def test_the_budget_rounds_up(budget, size, count):
    assert selection.poison_count(budget, size) == count


def test_the_rate_drops_where_the_authors_does():
    rates = [Crafter(learning_rate=1.0).rate(step) for step in (92, 93, 155, 156, 217, 218)]
    np.testing.assert_allclose(rates, [1, 0.1, 0.1, 0.01, 0.01, 0.001], rtol=1e-5)


def test_steps_are_adam_on_the_sign_of_the_ensembles_summed_gradient():
    rate, ensemble = np.array([0.01, 0.02, 0.03]), [surrogate(0), surrogate(1)]
    crafter = Crafter(learning_rate=tuple(rate), steps=100)
    state = crafter.init(KEY, BASES)
    delta, first, second = np.asarray(state.delta), 0, 0
    slope = jax.jit(jax.grad(matching_loss, 2))
    for t in 1, 2, 3:
        state, _ = jax.jit(crafter.step)(KEY, state, ensemble, BASES, LABELS)
        sign = np.sign(sum(slope(f, p, BASES / 255 + delta, LABELS, g) for f, p, g, _ in ensemble))
        first, second = 0.9 * first + 0.1 * sign, 0.999 * second + 0.001 * sign**2
        move = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        delta = np.clip(delta - rate / 2 * move, -16 / 255, 16 / 255)
    np.testing.assert_allclose(state.delta, delta, atol=1e-5)


def test_the_start_is_a_clipped_gaussian():
    delta = Crafter().init(KEY, jnp.full((100, 8, 8, 3), 0.5)).delta
    assert np.mean(np.abs(delta) > 15.99 / 255) == pytest.approx(0.317, abs=0.02)


@pytest.mark.parametrize(("retrains", "period"), [(1, 125), (2, 84), (4, 50), (8, 28)])
def test_retraining_follows_the_authors_periods(retrains, period):
    after = [period * number for number in range(1, retrains + 1)]
    assert [step - 1 for step in Search(Crafter(), retrains).retrain_before] == after


def test_there_are_exactly_as_many_retrainings_as_asked_for():
    for steps in range(1, 40):
        for retrains in range(steps + 1):
            search = Search(Crafter(steps=steps), retrains)
            assert {search.stage(done)[1] for done in range(steps)} - {0} == set(
                range(1, retrains + 1)
            )


def test_retraining_sees_the_current_poisons_and_restarts_begin_clean():
    search, calls = Search(Crafter(steps=6), retrains=1, restarts=2), []

    def train(restart, retraining, poisons):
        calls.append((restart, retraining, np.asarray(poisons)))
        return [surrogate(retraining)]

    states = dict(search.run(KEY, train, BASES, LABELS))
    assert [call[:2] for call in calls] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    current = [search.crafter.poisons(states[done].craft, BASES) for done in (4, 10)]
    np.testing.assert_array_equal(
        [call[2] for call in calls], [BASES, current[0], BASES, current[1]]
    )
    assert states[5].craft.opt_state.count == 5 and states[6].craft.opt_state.count == 0
    assert (current[0] != current[1]).any()


@pytest.mark.parametrize("distance", [d_mul, d_ed])
def test_restarts_keep_the_best_match(distance):
    search = Search(Crafter(steps=5, distance=distance), retrains=0, restarts=6)
    states = dict(search.run(KEY, lambda *_: [surrogate()], BASES, LABELS))
    curves = states[30].curves
    assert (curves.loss[:, -1] < curves.loss[:, 0]).all()
    best = int(np.argmin(-curves.cosine[:, -1] if distance is d_mul else curves.loss[:, -1]))
    # The last step's rate is too small to move a pixel by more than its rounding.
    nearly = search.crafter.poisons(states[5 * best + 4].craft, BASES)
    assert np.abs(np.asarray(states[30].best, int) - nearly).max() <= 1


def test_strong_takes_one_surrogate_at_each_step_at_a_falling_rate():
    crafter, ensemble = strong(Crafter(steps=4)), [surrogate(seed) for seed in range(2)]
    state, step = crafter.init(KEY, BASES), jax.jit(crafter.step)
    for turn in 0, 1, 0:
        alone, _ = step(KEY, state, [ensemble[turn]], BASES, LABELS)
        state, _ = step(KEY, state, ensemble, BASES, LABELS)
        np.testing.assert_allclose(state.delta, alone.delta, atol=1e-6)
    np.testing.assert_allclose([255 * crafter.rate(n) for n in (0, 2, 4)], [8, 4, 0], atol=1e-5)


def test_aligned_bases_have_the_largest_products_with_the_target_gradient():
    images = np.random.default_rng(1).integers(256, size=(20, 4, 4, 3), dtype=np.uint8)
    labels, target = np.arange(20) % 2 * 2, surrogate()
    each = per_sample_gradients(smooth_net, target.params, images / np.float32(255), labels)
    products = jax.vmap(optax.tree.vdot, (0, None))(each, target.target_gradient)
    expected = np.argsort(np.where(labels == 2, -products, np.inf))[:4]
    chosen = selection.aligned_bases([target], images, labels, 2, 4)
    np.testing.assert_array_equal(chosen, np.sort(expected))


def test_restarts_side_by_side_and_joined_equal_restarts_in_turn():
    search, train = (
        Search(Crafter(steps=4), retrains=1, restarts=3),
        lambda _, n, __: [surrogate(n)],
    )
    starts = [search.begin(KEY, BASES, restart) for restart in range(3)]
    *_, (_, ends) = search.run_restarts(KEY, train, BASES, LABELS, starts)
    joined, (*_, (_, in_turn)) = (
        functools.reduce(search.join, ends),
        search.run(KEY, train, BASES, LABELS),
    )
    np.testing.assert_array_equal(joined.best, in_turn.best)
    np.testing.assert_allclose(joined.curves, in_turn.curves, rtol=1e-4)
