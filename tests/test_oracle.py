"""Against values that the G-TDP authors' PyTorch code computed in float64."""

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import gtdp_jax
from gtdp_jax import augment, backend, models, training
from tests.helpers import relative_error

pytestmark = pytest.mark.numerical


@pytest.fixture(scope="module")
def oracle(real_data):
    return dict(np.load(real_data / "oracle_resnet18_width4.npz"))


@pytest.fixture(scope="module")
def network(oracle):
    flat = {}
    for name, value in oracle.items():
        if name.startswith("w/"):
            *layer, leaf = name[2:].replace("stem/", "stem_").replace("/block", "_block").split("/")
            collection = "batch_stats" if leaf in ("mean", "var") else "params"
            flat[collection, *(["body"] if layer != ["head"] else []), *layer, leaf] = value
    return training.as_function(models.Classifier(models.ResNet18(width=4)), unflatten_dict(flat))


def shifted(oracle, images):
    return augment.shift(images, oracle["dx"], oracle["dy"], oracle["mirror"], oracle["mean"])


def test_augmentation_and_logits(oracle, network):
    apply_fn, params = network
    images = shifted(oracle, training.to_float(oracle["poison_images"]))
    assert relative_error(images, oracle["augmented"]) < 1e-4
    assert relative_error(jax.jit(apply_fn)(params, images), oracle["logits"]) < 1e-4


@pytest.mark.parametrize(
    ("name", "chunk_size"), [("cos", None), ("ed", None), ("mul", None), ("mul", 4)]
)
def test_distance_and_pixel_gradient(oracle, network, name, chunk_size):
    label, distance = oracle["label"], getattr(gtdp_jax, f"d_{name}")

    def objective(images, network):
        target = gtdp_jax.mean_gradient(*network, training.to_float(oracle["target_images"]), label)
        images = shifted(oracle, images)
        return gtdp_jax.matching_loss(
            *network, images, label, target, distance, chunk_size=chunk_size
        )

    poisons = training.to_float(oracle["poison_images"])
    value, gradient = backend.jit(jax.value_and_grad(objective))(poisons, network)
    assert relative_error(value, oracle[f"d_{name}"]) < 1e-4
    assert relative_error(gradient, oracle[f"grad_{name}"]) < 1e-4
