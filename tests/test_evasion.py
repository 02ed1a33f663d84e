"""The arithmetic of UPSET and ANGRI."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import ndimage, special

import gtdp_jax
from gtdp_jax import backend, models, training
from gtdp_jax.augment import NoisyTurn
from gtdp_jax.evasion import direct, scores
from gtdp_jax.evasion.attack import Attack
from gtdp_jax.evasion.pgd import targeted_pgd
from gtdp_jax.evasion.training import PAPER_RECIPE, GeneratorTrainer, Goal
from gtdp_jax.models import deconv, generators
from gtdp_jax.tasks import catalog
from gtdp_jax.tasks.generators import NETWORKS
from tests.helpers import random_variables, relative_error

pytestmark = pytest.mark.numerical
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
IMAGES = RNG.integers(64, 192, size=(96, 4, 4, 1), dtype=np.uint8)
WEIGHTS = RNG.normal(0, 3, size=(16, 3)).astype(np.float32)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


NETWORK = Partial(linear), WEIGHTS
LABELS = linear(WEIGHTS, IMAGES / 255).argmax(1)


def test_equation_4_sums_over_classifiers_and_pixels():
    logits, residuals = RNG.normal(size=(2, 5, 3)), RNG.normal(size=(5, 4, 4, 2))
    targets = np.array([0, 2, 1, 1, 0])
    fooling = -special.log_softmax(logits, -1)[:, np.arange(5), targets]
    price = 0.3 * (residuals**2).sum((1, 2, 3))
    loss = jax.jit(gtdp_jax.fooling_loss)
    assert (
        relative_error(loss(list(logits), targets, residuals, 0.3), np.mean(fooling.sum(0) + price))
        < 1e-6
    )
    assert (
        relative_error(loss(logits[0], targets, residuals, 0.3), np.mean(fooling[0] + price)) < 1e-6
    )


def test_the_fidelity_score_is_the_norm_in_grey_levels_per_value():
    before = np.full((2, 2, 2, 3), 9, np.uint8)
    after = before.copy()
    after[0, 0, 0] = 6, 13, 9
    assert gtdp_jax.fidelity_score(before, after) == pytest.approx(5 / 12 / 2)
    assert gtdp_jax.fidelity_score(before / 255, after / 255) == pytest.approx(5 / 12 / 2)


def test_scores_cover_every_image_and_each_wrong_class_once():
    table = RNG.integers(-60, 60, size=(3, 4, 4, 1))
    labels = np.arange(96) % 3
    perturb = Partial(lambda table, x, t: (x + table[t]).astype(jnp.uint8), table)
    [row] = scores.score(perturb, [NETWORK], IMAGES[:37], labels[:37], 3)

    pairs = np.array([(n, t) for n in range(37) for t in range(3) if t != labels[n]])
    change, targets = table[pairs[:, 1]].reshape(74, -1), pairs[:, 1]
    odds = special.softmax(linear(WEIGHTS, (IMAGES[pairs[:, 0]] + table[targets]) / 255), 1)
    fooled, lengths = odds.argmax(1) == targets, np.linalg.norm(change, axis=1)
    assert row.pop("tfr_by_target") == pytest.approx(
        [fooled[targets == t].mean() for t in range(3)]
    )
    assert row == pytest.approx(
        {
            "tfr": fooled.mean(),
            "mr": np.mean(odds.argmax(1) != labels[pairs[:, 0]]),
            "confidence": odds.max(1)[fooled].mean(),
            "fidelity_score": lengths.mean() / 16,
            "l2": lengths.mean() / 255,
            "linf": np.abs(table).max(),
            "psnr": 10 * np.log10(255**2 / np.mean(change**2)),
            "pairs": 74,
        },
        rel=1e-5,
    )


def test_both_forms_of_deconvolution_spread_each_pixels_kernel():
    x, kernel = RNG.normal(size=(2, 3, 2, 4)), RNG.normal(size=(3, 3, 4, 5))
    expected = np.zeros((2, 7, 5, 5))
    for i, j in np.ndindex(3, 2):
        expected[:, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += np.einsum(
            "nc,hwco->nhwo", x[:, i, j], kernel
        )
    for spread in deconv.by_product, deconv.by_convolution:
        assert relative_error(spread(jnp.array(x), jnp.array(kernel)), expected[:, :6, :4]) < 1e-6


@pytest.mark.parametrize(
    ("network", "shape", "layers"),
    [
        (generators.UpsetDense, (28, 28, 1), [(10, 128, 256, 512, 1024, 512, 784)]),
        (
            generators.AngriDense,
            (28, 28, 1),
            [(10, 128, 256, 512), (784, 128, 256, 512), (1024, 1024, 512, 784)],
        ),
        (
            generators.UpsetConv,
            (32, 32, 3),
            [(10, 32, 64, 64, 128, 128, 128, 128, 64, 32, 16, 8, 3)],
        ),
    ],
)
def test_the_generators_have_the_printed_widths(network, shape, layers):
    params = jax.eval_shape(lambda: Attack(network(10)).init(KEY, shape))
    found = [layer["kernel"].shape[-2:] for layer in params.values()]
    assert sorted(found) == sorted(pair for widths in layers for pair in itertools.pairwise(widths))


@pytest.mark.parametrize("method", ["upset", "angri"])
def test_the_target_branch_runs_once_per_class_to_the_same_effect(method):
    images, targets = RNG.uniform(size=(7, 13, 10, 2)), np.arange(7) % 3
    attack, rows = Attack(NETWORKS[method, "small"](3)), set()
    params = jax.jit(attack.init, static_argnums=1)(KEY, images.shape[1:])

    def watch(call, arguments, keywords, context):
        if context.module.name == "t1":
            rows.add(len(arguments[0]))
        return call(*arguments, **keywords)

    with nn.intercept_methods(watch):
        together = jax.jit(attack.apply)(params, images, targets)[1]
    assert rows == {3} and together.shape == images.shape
    assert (
        relative_error(jax.jit(attack.apply)(params, images[4:6], targets[4:6])[1], together[4:6])
        < 1e-5
    )


def test_equation_3_clips_and_a_scale_is_a_hard_bound():
    params = {"residuals": np.array([9, -9, 0.1], np.float32).reshape(3, 1, 1, 1)}
    images = np.array([250, 3, 100], np.uint8).reshape(3, 1, 1, 1)

    def perturb(scale):
        return (
            Attack(generators.Table(3), scale)
            .perturb(params, images, np.arange(3))
            .ravel()
            .tolist()
        )

    assert perturb(2.0) == [255, 0, 125] and perturb(2 * 4 / 255) == [254, 0, 100]
    assert perturb(None) == [255, 0, 140]


def test_training_fools_and_ends_at_the_fidelity_score_asked_for():
    recipe = dataclasses.replace(PAPER_RECIPE, learning_rate=0.02, batch_size=32, epochs=150)
    trainer = GeneratorTrainer(Attack(generators.Table(3)), IMAGES.shape, 3, recipe)

    def score(params):
        return scores.score(Partial(trainer.attack.perturb, params), [NETWORK], IMAGES, LABELS, 3)[
            0
        ]

    faint, bold, aimed = (
        trainer.fit(KEY, IMAGES, LABELS, [NETWORK], goal)
        for goal in (Goal(10.0), Goal(0.01), Goal(1.0, fidelity=5.0))
    )
    assert score(faint)["tfr"] < 0.5 and score(bold)["tfr"] > 0.95
    assert score(aimed)["fidelity_score"] == pytest.approx(5, rel=0.05)
    rescaled = direct.rescaled(trainer.attack, bold, IMAGES, (LABELS + 1) % 3, 3.0)
    assert score(rescaled)["fidelity_score"] == pytest.approx(3, rel=0.05)


def test_pgd_finds_a_linear_classifiers_best_change_within_its_bounds():
    network, direction = (Partial(linear), WEIGHTS[:, :2]), WEIGHTS[:, 1] - WEIGHTS[:, 0]

    def change(epsilon):
        found = backend.jit(targeted_pgd)([network], 4.0, epsilon, IMAGES, 1)
        return (found.astype(int) - IMAGES).reshape(96, -1)

    assert np.abs(change(1.0) - (4 * 16 * direction / np.linalg.norm(direction))[None]).max() < 0.6
    assert (change(3 / 255) == 3 * np.sign(direction)[None]).all()


def test_m4s_augmentation_turns_shifts_and_adds_noise():
    bar = np.zeros((500, 28, 28, 1), np.float32)
    bar[:, 13:15, 8:20] = 1
    moved = np.asarray(NoisyTurn(noise=0)(KEY, bar))[..., 0]
    shifts = np.array([ndimage.center_of_mass(image) for image in moved]) - 13.5
    assert np.all((np.abs(shifts).max(0) > 5.2) & (np.abs(shifts).max(0) < 6.6))
    rows, columns = np.indices((28, 28))[:, None] - (shifts.T + 13.5)[..., None, None]
    slopes = (moved * rows * columns).sum((1, 2)) / (moved * columns**2).sum((1, 2))
    assert 9 < np.degrees(np.abs(slopes).max()) < 10.5
    assert NoisyTurn()(KEY, np.full_like(bar, 0.5)).std() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("name", ["m1", "m2", "m3", "m4", "c1", "c2", "c3", "c4"])
def test_the_classifiers_give_their_pytorch_twins_logits(name):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_models

    shape = (28, 28, 1) if name[0] == "m" else (32, 32, 3)
    model = models.Classifier(catalog.MODELS[name].body, 10, (0.0,), (1.0,))
    variables, twin = random_variables(model, shape=shape), torch_models.build(name).eval()
    torch_models.load_flax(twin, name, variables)
    x = torch.rand(2, *shape)
    theirs = twin(x.permute(0, 3, 1, 2)).detach().numpy()
    assert relative_error(backend.jit(model.apply)(variables, x.numpy()), theirs) < 1e-4


@pytest.mark.parametrize("method", ["upset", "angri"])
@pytest.mark.parametrize("layers", ["dense", pytest.param("conv", marks=pytest.mark.slow)])
def test_the_benchmarks_baselines_have_our_loss(method, layers):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_evasion, torch_models

    name, shape = ("m3", (28, 28, 1)) if layers == "dense" else ("c4", (32, 32, 3))
    images, targets = RNG.integers(256, size=(2, *shape), dtype=np.uint8), np.array([3, 7])
    model = models.Classifier(catalog.MODELS[name].body, 10, (0.4,), (0.3,))
    variables = random_variables(model, shape=shape)
    attack = Attack(NETWORKS[method, layers](10), 2.0 if method == "upset" else None)
    params = jax.tree.map(
        lambda x: RNG.normal(0, 1.4 * np.prod(x.shape[:-1], initial=1) ** -0.5, x.shape).astype(
            "f"
        ),
        jax.eval_shape(lambda: attack.init(KEY, shape)),
    )
    perturbed, output = backend.jit(attack.apply)(params, images, targets)
    residuals = output if method == "upset" else 2 * (perturbed - training.to_float(images))
    ours = gtdp_jax.fooling_loss(
        jax.jit(model.apply)(variables, perturbed), targets, residuals, 0.01
    )

    for tuned in False, True:
        generator, classifier = torch_evasion.Generator(method, layers), torch_models.build(name)
        torch_models.load_flax(generator, method, {"params": params})
        torch_models.load_flax(classifier, name, variables)
        twin = torch_evasion.Training(generator, classifier, (0.4,), (0.3,), tuned=tuned)
        theirs = twin.loss(
            twin.pixels(images), torch.tensor(targets, device=twin.mean.device), 0.01
        )
        assert relative_error(ours, theirs.item()) < (0.05 if torch_evasion.ON_GPU else 1e-4)
