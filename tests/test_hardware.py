"""What only pods, GPU clusters and other systems would show, as far as stand-ins can show it."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from gtdp_jax import backend, tasks
from gtdp_jax.runs import cache
from gtdp_jax.tasks import saved
from tests.helpers import TINY, failure, gtdp

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("platform", "hosts", "kept"), [("gpu", 2, 0), ("gpu", 1, 1), ("tpu", 2, 1)]
)
def test_several_gpu_hosts_all_compile_every_program(platform, hosts, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)

    def sevenfold(x):
        return 7 * x

    with cache.cached_compilation(tmp_path):
        assert jax.jit(sevenfold)(2) == 14
    assert len(list((tmp_path / "programs").glob("jit_sevenfold-*"))) == kept
    assert jax.config.jax_enable_compilation_cache


@pytest.mark.parametrize("model", ["small", "tests.own_models:Tiny"])
def test_float32_on_a_tpu_is_multiplied_in_float32(model, cache_dir, monkeypatch):
    products = {}

    def lower_the_gradient(settings):
        blueprint = saved.Blueprint(model, ("a", "b"), (16, 16, 3), (0.5,) * 3, (0.2,) * 3)
        for precision in "float32", "bfloat16":
            apply = blueprint.build(precision).apply
            gradient = jax.jit(jax.grad(lambda *inputs, f=apply: f(*inputs).sum(), (0, 1)))
            traced = gradient.trace(saved.shapes(blueprint), np.zeros((2, 16, 16, 3), np.float32))
            lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
            products[precision] = [x for x in lines if "dot_general" in x or ".convolution" in x]

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(tasks, "run", lower_the_gradient)
    gtdp("--cache-dir", cache_dir)
    assert not backend.on_cpu()
    assert products["float32"] and all("HIGHEST" in line for line in products["float32"])
    if model != "small":
        assert not any("HIGHEST" in line for line in products["bfloat16"])


def test_a_pod_without_distributed_is_refused_at_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    places = ["--workdir", tmp_path / "run", "--cache-dir", tmp_path / "cache"]
    assert "one of 4 hosts" in failure(capsys, 2, *TINY, *places)
    assert not list(tmp_path.iterdir())


def test_a_clone_without_symbolic_links_imports_everything(tmp_path):
    folders = "models", "data_pipelines"
    shutil.copytree(ROOT / "gtdp_jax", tmp_path / "gtdp_jax", ignore=lambda *_: folders)
    for name in folders:
        shutil.copytree(ROOT / name, tmp_path / name)
        (tmp_path / "gtdp_jax" / name).write_text(f"../{name}")  # As Git writes a link on Windows.
    script = (
        # An editable install would find the folders in the real checkout.
        "import sys; sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f)]\n"
        "from gtdp_jax.tasks import gtdp; from gtdp_jax import data_pipelines, models\n"
        "print(data_pipelines.__file__, models.__file__)"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.count(str(tmp_path)) == 2
