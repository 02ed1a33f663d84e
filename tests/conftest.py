import os
from pathlib import Path

import jax
import pytest
from etils.epath import backend, gpath

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _true_float32(request):
    """A GPU multiplies float32 in TF32 by default, which is too coarse for numerical checks."""
    numerical = request.node.get_closest_marker("numerical")
    with jax.default_matmul_precision("highest" if numerical else None):
        yield


@pytest.fixture(autouse=True)
def _no_real_bucket(monkeypatch):
    """A cloud client would look for credentials on the network. test_buckets.py has a stand-in."""

    def choose(path):
        if path._uri_scheme:
            pytest.fail(f"{path} would reach a real bucket")
        return backend.os_backend

    monkeypatch.setattr(gpath._GPath, "_backend", property(choose))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data that docs/development.md describes."""
    if "GTDP_TEST_DATA" not in os.environ:
        pytest.skip("GTDP_TEST_DATA is not set")
    return Path(os.environ["GTDP_TEST_DATA"])


@pytest.fixture(scope="session")
def cifar10_dir():
    if "GTDP_TEST_CIFAR10" not in os.environ:
        pytest.skip("GTDP_TEST_CIFAR10 is not set")
    return Path(os.environ["GTDP_TEST_CIFAR10"])


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One cache for the session, so that tests share compiled programs."""
    return tmp_path_factory.mktemp("cache")
