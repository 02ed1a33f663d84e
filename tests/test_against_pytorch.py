"""The benchmark's baselines and our models compute the same things from the same weights."""

import jax
import numpy as np
import pytest

from gtdp_jax import augment, backend, matching_loss, mean_gradient, models, training
from gtdp_jax.data_pipelines import cifar10
from gtdp_jax.tasks import catalog
from tests.helpers import EVERY_MODEL, random_variables, relative_error

torch = pytest.importorskip("torch")
from benchmarks import outside_models, torch_baselines, torch_models  # noqa: E402

pytestmark = pytest.mark.numerical
IMAGES = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def twin(name, variables, side):
    model = torch_models.build(name)
    torch_models.load_flax(model, name, variables)
    return torch_baselines.BASELINES[side](model)


@pytest.mark.parametrize("name", outside_models.BUILDERS)
def test_same_logits_as_an_outside_implementation(name):
    """At a size that is not square, and that neither strides nor windows divide."""
    model, shape = models.Classifier(catalog.MODELS[name].body), (32, 32, 3)
    if name != "levit384":  # Its offset biases fix the size.
        shape = (45, 26, 3)
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    variables = random_variables(model)
    ours = backend.jit(model.apply)(variables, training.to_float(images))
    theirs = (
        twin(name, variables, "published").model.cpu().eval()(torch_baselines.normalise(images))
    )
    assert relative_error(ours, theirs.detach().numpy()) < 1e-4


def test_levit_on_more_tokens_is_timms():
    """At 32 pixels its later stages have one token, which would hide any fault in attention."""
    body = models.LeViT384(widths=(64, 96, 128), heads=(2, 3, 4), depth=1)
    model, images = models.Classifier(body), np.tile(IMAGES[:2], (1, 3, 5, 1))
    images = images + np.random.default_rng(0).integers(99, size=images.shape, dtype=np.uint8)
    variables = random_variables(model, shape=images.shape[1:])
    theirs = outside_models.levit(images.shape[1:3], body.widths, body.heads, body.depth).eval()
    torch_models.load_flax(theirs, "levit384", variables)
    ours = backend.jit(model.apply)(variables, training.to_float(images))
    assert relative_error(ours, theirs(torch_baselines.normalise(images)).detach().numpy()) < 1e-4


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_same_loss_and_pixel_gradient(name):
    model = models.Classifier(catalog.MODELS[name].body)
    variables, (poisons, views) = random_variables(model), np.split(IMAGES, [6])
    dx, dy = np.random.default_rng(1).uniform(-4, 4, (2, 6)).astype(np.float32)
    draws = dx, dy, dx > dy

    def objective(images, network):
        target = mean_gradient(*network, training.to_float(views), 3)
        return matching_loss(*network, augment.shift(images, *draws, model.mean), 3, target)

    network = training.as_function(model, variables)
    loss, gradient = backend.jit(jax.value_and_grad(objective))(training.to_float(poisons), network)

    device = torch_baselines.DEVICE
    for side in torch_baselines.BASELINES:
        if side == "tuned" and torch_baselines.ON_GPU and name != "small":
            continue  # Each would take a minute of torch.compile.
        baseline, x = twin(name, variables, side), torch_baselines.normalise(poisons).to(device)
        moved = torch_baselines.shift(
            x.requires_grad_(), *(torch.tensor(d).to(device) for d in draws)
        )
        labels = torch.full((6,), 3, device=device)
        their_loss, slope = baseline.match(moved, labels, baseline.target_gradient(views, 3))
        slope = torch.autograd.grad(moved, x, slope)[0].permute(0, 2, 3, 1).cpu().numpy()
        bfloat16 = side == "tuned" and torch_baselines.ON_GPU
        assert relative_error(loss, their_loss.item()) < (0.1 if bfloat16 else 1e-3)
        # Rounding flips a few of a million ReLUs, and each flip moves the gradient a little.
        assert relative_error(gradient, slope / cifar10.STD) < (0.5 if bfloat16 else 2e-2)


def test_same_weights_and_statistics_after_training_steps(monkeypatch):
    model, labels = models.Classifier(models.SmallNet()), np.arange(8)
    variables = random_variables(model)
    trainer = training.Trainer(model, training.Recipe(0.01, 8), IMAGES.shape)
    state = jax.jit(trainer.init)(jax.random.key(0))._replace(variables=variables)
    step = backend.jit(trainer.step)
    for _ in range(2):
        state = step(jax.random.key(0), state, IMAGES, labels)

    monkeypatch.setattr(torch_baselines, "augment", lambda x: x)
    baseline = twin("small", variables, "published")
    list(baseline.train(IMAGES, labels, 8, [0.01, 0.01]))

    def moved(after):
        before = twin("small", variables, "published").model.state_dict()
        names = [name for name in before if not name.endswith("tracked")]
        return [(after.model.state_dict()[name] - before[name]).cpu().numpy() for name in names]

    for pair in zip(
        moved(twin("small", state.variables, "published")), moved(baseline), strict=True
    ):
        assert relative_error(*pair) < 5e-3
