"""Small models and comparisons that several test files use."""

import contextlib
import functools
import http.server
import json
import re
import struct
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from PIL import Image, ImageCms

from gtdp_jax import cli
from gtdp_jax.tasks import settings

TINY = ["--train-size", "128", "--test-size", "40", "--epochs", "2"]
TINY_GTDP = [*TINY, "--steps", "4", "--retrains", "1", "--victim-runs", "2"]
EVERY_MODEL = [
    name if name in ("small", "vgg11", "resnet18") else pytest.param(name, marks=pytest.mark.slow)
    for name in settings.MODELS
    if not re.fullmatch(r"[mc]\d|small_gn", name)  # Those have tests of their own.
]


def relative_error(actual, expected):
    actual, expected = (np.asarray(ravel_pytree(x)[0], np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def smooth_net(params, images):
    """A convolution and a dense layer in plain JAX. With no kinks, finite differences are fair."""
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(
        images, params["conv"], (2, 2), "SAME", dimension_numbers=layout
    )
    return jnp.tanh(x).reshape(len(x), -1) @ params["dense"]


def smooth_problem(count=7, seed=0):
    """Parameters, images, labels and a target gradient for `smooth_net`."""
    rng = np.random.default_rng(seed)

    def tree():
        shapes = {"conv": (3, 3, 3, 4), "dense": (16, 5)}
        return {name: jnp.asarray(0.3 * rng.normal(size=s)) for name, s in shapes.items()}

    images = jnp.asarray(rng.uniform(size=(count, 4, 4, 3)))
    return tree(), images, jnp.asarray(rng.integers(5, size=count)), tree()


def plain_mean_gradient(apply_fn, params, images, labels):
    def loss(params):
        logits = apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return jax.grad(loss)(params)


def random_variables(model, seed=0, shape=(32, 32, 3)):
    """Plausible weights and statistics, without the cost of compiling `init`."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        if leaf.ndim > 1:
            return rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(np.float32)
        centre = 1 if path[-1].key in ("scale", "var", "log_scale") else 0
        return rng.uniform(centre - 0.2, centre + 0.2, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, *shape)))
    return jax.tree.map_with_path(draw, shapes)


def write_photos(folder, names, seed=0, size=(32, 32), wide_gamut=False):
    rng, options = np.random.default_rng(seed), {"icc_profile": display_p3()} if wide_gamut else {}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name, **options)
    return folder


def display_p3():
    """The colour profile of phones' photos: sRGB's, with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        [start] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(x * 2**16) for x in xyz))
    return bytes(profile)


def cache_without_models(folder, cache_dir):
    """A new cache that shares only the compiled programs of the session's."""
    (cache_dir / "programs").mkdir(exist_ok=True)
    folder.mkdir()
    (folder / "programs").symlink_to(cache_dir / "programs")
    return folder


def small_attack(folder, cache_dir):
    """The flags of the quickest whole attack, with its data and its cache in `folder`."""
    images = np.random.default_rng(0).integers(256, size=(65, 8, 8, 3), dtype=np.uint8)
    np.savez(folder / "set.npz", images=images[:60], labels=np.arange(60) % 3)
    np.savez(folder / "views.npz", images=images[60:])
    flags = """--target-class=0 --adversarial-class=1 --known-views=2 --epochs=2 --batch-size=24
        --model=tests.own_models:Linear --steps=2 --retrains=0 --victim-runs=1"""
    files = ["--dataset", folder / "set.npz", "--target", folder / "views.npz"]
    return [
        *files,
        *flags.split(),
        "--cache-dir",
        cache_without_models(folder / "cache", cache_dir),
    ]


@contextlib.contextmanager
def serve(folder, monkeypatch):
    """The folder's URL on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def gtdp(*arguments):
    cli.main([str(argument) for argument in arguments])


def failure(capsys, status, *arguments):
    """The one-line message of a command that must exit with `status`."""
    with pytest.raises(SystemExit) as stop:
        gtdp(*arguments)
    assert stop.value.code == status
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1].startswith("error: ")
    return lines[-1]


def read_json(path):
    return json.loads(path.read_text())


def outputs(folder):
    """Everything that a gtdp run found, in a form that compares bit for bit."""
    arrays = {
        (name, key): value.tobytes()
        for name in ("poisons.npz", "logits.npz")
        for key, value in np.load(folder / name).items()
    }
    metrics = sorted((folder / "metrics.jsonl").read_text().splitlines())
    return arrays, metrics, read_json(folder / "results.json")["rows"]
