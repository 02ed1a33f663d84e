"""Each defence against an independent computation, or a planted case whose answer is known."""

import dataclasses
import importlib
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from scipy import signal, spatial

from gtdp_jax import defenses, inference, models
from gtdp_jax.augment import RandomShift
from gtdp_jax.defenses import Defense
from gtdp_jax.training import Recipe, Trainer
from tests.helpers import plain_mean_gradient, random_variables, relative_error
from tests.own_models import Tiny

pytestmark = pytest.mark.numerical
epic = importlib.import_module("gtdp_jax.defenses.epic")
KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3
PLAIN = Trainer(
    models.Foreign(Tiny, 3), Recipe(1.0, 12, 8, (1,), momentum=0, weight_decay=0), IMAGES.shape
)


def update(defense):
    """One step's change to the parameters, negated: at a rate of 1, the gradient that was used."""
    trainer = defense.trainer(PLAIN)
    state = jax.jit(trainer.init)(KEY)
    after = jax.jit(trainer.step)(KEY, state, IMAGES, LABELS).variables["params"]
    network = inference.as_function(trainer.model, state.variables)
    return optax.tree.sub(state.variables["params"], after), network


def planted():
    """Three classes of 100, far apart. Ten of class 0 look like class 1, as poisons do."""
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    poisons = (labels == 0) & (np.arange(300) < 30)
    features = 10 * np.eye(3, 8)[np.where(poisons, 1, labels)] + rng.normal(size=(300, 8))
    return types.SimpleNamespace(features=features, labels=labels, rng=rng), poisons


def test_jpeg_is_pillows_at_quality_10():
    Image.fromarray(IMAGES[1]).save(file := io.BytesIO(), "JPEG", quality=10)
    np.testing.assert_array_equal(defenses.jpeg().images(IMAGES)[1], Image.open(file))
    assert defenses.jpeg(90).images(IMAGES[..., :1]).shape == (12, 16, 16, 1)


def test_bit_depth_keeps_the_top_bits():
    np.testing.assert_array_equal(defenses.bit_depth().images(IMAGES), IMAGES // 64 * 64)
    np.testing.assert_array_equal(defenses.bit_depth(8).images(IMAGES), IMAGES)


def test_the_blur_is_3x3_and_the_papers_sigma_changes_nothing():
    line = np.exp(-0.5 * np.array([1, 0, 1]))
    padded = np.pad(IMAGES[0, ..., 2], 1, "reflect")
    expected = signal.convolve2d(padded, np.outer(line, line) / line.sum() ** 2, "valid")
    np.testing.assert_array_equal(defenses.gaussian().images(IMAGES)[0, ..., 2], expected.round())
    np.testing.assert_array_equal(defenses.gaussian(0.1).images(IMAGES), IMAGES)


def test_mixup_blends_images_and_labels_alike_and_the_loss_follows():
    labels = jnp.eye(12)
    images, soft = defenses.mixup().mix(KEY, IMAGES / np.float32(255), labels)
    assert relative_error(images, np.tensordot(soft, IMAGES / 255, 1)) < 1e-6
    assert np.allclose(soft.sum(1), 1) and 0 < soft[0, 0] < 1
    gradient, network = update(Defense(mix=lambda key, x, y: (x, jnp.roll(y, 1, axis=1))))
    expected = plain_mean_gradient(*network, IMAGES / np.float32(255), (LABELS + 1) % 3)
    assert relative_error(gradient, expected) < 1e-5


def test_cutout_hides_one_patch_of_each_image():
    images = np.tile(IMAGES, (20, 1, 1, 1)) / np.float32(255)
    hidden = np.asarray(defenses.cutout().mix(KEY, images, None)[0] != images).any(-1)
    rows, columns = hidden.any(2).sum(1), hidden.any(1).sum(1)
    assert (hidden.sum((1, 2)) == rows * columns).all()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (4, 8, 4, 8)


def test_gradient_noise_clips_the_mean_and_dp_sgd_each_image():
    def clipped(gradient):
        return optax.tree.scale(min(1, 0.05 / optax.tree.norm(gradient)), gradient)

    gradient, network = update(defenses.gradient_noise(0, norm=0.05))
    images = IMAGES / np.float32(255)
    assert relative_error(gradient, clipped(plain_mean_gradient(*network, images, LABELS))) < 1e-4
    each = [clipped(plain_mean_gradient(*network, images[[n]], LABELS[[n]])) for n in range(12)]
    expected = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *each)
    assert relative_error(update(defenses.dp_sgd(0, norm=0.05))[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("make", "deviation"), [(defenses.gradient_noise, 100), (defenses.dp_sgd, 100 / 12)]
)
def test_the_noise_has_the_stated_deviation(make, deviation):
    noise = update(make(50, norm=2.0))[0]["Tiny_0"]["Dense_0"]["kernel"]
    assert noise.std() == pytest.approx(deviation, rel=0.1)


def test_spectral_signatures_drop_the_planted_and_as_many_from_every_class():
    evidence, poisons = planted()
    keep = defenses.spectral(10 / 300).keep(evidence)
    assert not keep[poisons].any() and np.bincount(evidence.labels[~keep]).tolist() == [15] * 3
    assert np.bincount(evidence.labels[defenses.spectral(0.9).keep(evidence)]).tolist() == [1] * 3


def test_knn_is_a_vote_of_the_nearest_others(monkeypatch):
    evidence, poisons = planted()
    np.testing.assert_array_equal(defenses.knn(10 / 300).keep(evidence), ~poisons)
    monkeypatch.setattr(defenses.filters, "_DISTANCES_AT_ONCE", 7000)
    evidence.features = evidence.features + 6 * evidence.rng.normal(size=(300, 8))
    nearest = spatial.KDTree(evidence.features).query(evidence.features, 7)[1][:, 1:]
    votes = (evidence.labels[nearest] == evidence.labels[:, None]).mean(1)
    np.testing.assert_array_equal(defenses.knn(3 / 300).keep(evidence), votes >= 0.5)


def test_activation_clustering_keeps_the_larger_cluster():
    evidence, poisons = planted()
    keep = defenses.activation_clustering().keep(evidence)
    assert (keep == ~poisons)[evidence.labels == 0].all() and 50 <= keep[
        evidence.labels == 1
    ].sum() < 80
    np.testing.assert_array_equal(defenses.activation_clustering(0.2).keep(evidence), ~poisons)
    evidence.features = np.ones((300, 8))
    assert defenses.activation_clustering().keep(evidence).all()


@pytest.mark.parametrize("tabulated", [0, 1000])
def test_epics_medoids_are_the_plain_greedy_choice(tabulated, monkeypatch):
    monkeypatch.setattr(epic, "_MOST_TO_TABULATE", tabulated)
    points = np.random.default_rng(0).normal(size=(150, 4)) ** 3
    similarity, chosen = np.exp(-spatial.distance_matrix(points, points) / 4), []
    for _ in range(12):
        best = similarity[:, chosen].max(1, initial=0)
        chosen.append(np.maximum(best[:, None], similarity).sum(0).argmax())
    expected = np.array(chosen)[similarity[:, chosen].argmax(1)]
    np.testing.assert_array_equal(epic.medoids(points, 12), expected)


def test_epic_drops_isolated_gradients_only():
    labels = np.arange(200) % 4
    logits = 8 * np.eye(4)[labels] + 0.1 * np.random.default_rng(0).normal(size=(200, 4))
    logits[0], logits[4] = (0, 9, 0, 0), (0, 0, 9, 0)
    assert np.flatnonzero(~epic.keep_grouped(logits, labels, 0.06)).tolist() == [0, 4]
    assert epic.keep_grouped(logits, labels, 0.001).all()


@pytest.mark.parametrize(
    ("epochs", "rounds"),
    [(40, [5, 10, 15, 20, 25, 30, 35]), (16, [2, 4, 6, 8, 10, 12, 14]), (2, [1])],
)
def test_pruning_scales_with_the_length_of_training_and_drops_for_good(epochs, rounds):
    sizes = []

    def drop_one(evidence):
        sizes.append(len(evidence.labels))
        return np.arange(sizes[-1]) > 0

    defense = Defense(prune=drop_one)
    trainer = defense.trainer(dataclasses.replace(PLAIN, recipe=Recipe(epochs=epochs)))
    state, seen = trainer.init(KEY), []
    for epoch in range(epochs):
        state = defense.revise(trainer, KEY, IMAGES, LABELS, None, epoch, state)
        seen += [epoch] * (len(sizes) - len(seen))
    assert seen == rounds and np.flatnonzero(~state.keep).tolist() == list(range(len(rounds)))


def test_a_dropped_image_has_no_say_in_training():
    plain = dataclasses.replace(PLAIN, recipe=Recipe(0.1, 5, epochs=2))
    defense = defenses.random_removal(0.25) + defenses.bit_depth(8)
    variables, kept = defense.fit(plain, KEY, IMAGES, LABELS)
    assert kept.sum() == 9
    for number in 0, 1:
        altered = IMAGES.copy()
        altered[np.flatnonzero(kept == number)[0]] = 0
        assert (
            relative_error(defense.fit(plain, KEY, altered, LABELS)[0], variables) > 0
        ) == number


def test_a_filter_judges_by_a_model_of_everything():
    plain, seen = dataclasses.replace(PLAIN, recipe=Recipe(0.1, 5, epochs=2)), []
    Defense(keep=lambda e: seen.append(e.logits) or e.labels > 0).fit(plain, KEY, IMAGES, LABELS)
    assert (
        relative_error(
            seen[0], inference.predict(plain.model, plain.fit(KEY, IMAGES, LABELS), IMAGES)
        )
        == 0
    )


def test_features_are_what_the_last_layer_takes():
    model = models.Classifier(models.SmallNet((4, 8), group_norm=True), 3)
    variables = random_variables(model, shape=(16, 16, 3))
    features, head = (
        inference.outputs(*inference.as_features(model, variables), IMAGES),
        variables["params"]["head"],
    )
    logits = inference.predict(model, variables, IMAGES)
    assert relative_error(features @ head["kernel"] + head["bias"], logits) < 1e-5


def test_a_whole_pixel_shift_is_a_padded_crop():
    image = np.arange(1, 26, dtype=np.float32).reshape(1, 5, 5, 1).repeat(300, 0)
    moved = RandomShift((0.0,), 1, mirror=False, whole_pixels=True)(KEY, image)
    crops = np.lib.stride_tricks.sliding_window_view(np.pad(image[0, ..., 0], 1), (5, 5))
    assert {x.tobytes() for x in np.asarray(moved) + 0.0} == {
        x.tobytes() for x in crops.reshape(9, 25)
    }
