"""Several devices and hosts: simulated devices, in real processes that meet on loopback."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from gtdp_jax import backend, models, sharding, training
from gtdp_jax.poisoning.crafting import Crafter, Surrogate
from tests import parallel_cases
from tests.helpers import TINY, failure, gtdp, read_json, relative_error

ROOT = Path(__file__).parent.parent
# A dense model compiles quickly. 3 victims, 3 restarts and 7 poisons divide by neither 2 nor 4.
TRIAL = [*TINY, "--model=m3", "--batch-size=50", "--steps=4", "--retrains=1", "--victim-runs=3"]
TRIAL += ["--restarts=3", "--checkpoint-seconds=0"]


@contextlib.contextmanager
def started(devices, *commands):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            words = [sys.executable, *map(str, command)]
            process = subprocess.Popen(words, cwd=ROOT, env=environment, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ended(processes, status=0):
    """Each one's standard output and standard error."""
    streams = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), streams
    return streams


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def two_hosts(folder, *flags, second=()):
    """Only the first is given the run folder and its cache, as if they shared no disk."""
    common = ["run.py", *flags, "--coordinator", loopback(), "--num-processes=2"]
    places = ([f"--workdir={folder}{n}", f"--cache-dir={folder}{n}-cache"] for n in ("", "-other"))
    return [*common, "--process-id=0", *next(places)], [
        *common,
        "--process-id=1",
        *next(places),
        *second,
    ]


def wait_for(folder, pattern, processes):
    while not any(folder.glob(pattern)):
        assert all(process.poll() is None for process in processes), ended(processes)
        time.sleep(0.002)


@pytest.fixture(scope="module")
def one_device():
    return parallel_cases.compute()


@pytest.fixture(scope="module")
def reference(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("reference")
    gtdp(*TRIAL, "--workdir", folder, "--cache-dir", cache_dir)
    return folder


def assert_same(results, expected):
    for name in "training", "victims", "streaming", "logits", "crafting", "restarts", "generator":
        assert relative_error(results[name], expected[name]) < 1e-5, name
    for part in 0, 1:  # The loss, and the pixel gradient.
        assert relative_error(results["crafting"][part], expected["crafting"][part]) < 1e-5
    assert relative_error(results["training"][0].loss, expected["training"][0].loss) < 1e-5


def assert_same_run(folder, reference):
    assert {x.name for x in folder.iterdir()} == {x.name for x in reference.iterdir()}
    ours, theirs = (np.load(f / "poisons.npz")["images"] for f in (folder, reference))
    assert np.mean(ours != theirs) < 0.01  # Rounding can turn the sign of a gradient near zero.
    for name in "m3", "clean_m3":
        ours, theirs = (np.load(f / "logits.npz")[name] for f in (folder, reference))
        assert relative_error(ours, theirs) < 1e-2
    rows = [len((f / "metrics.jsonl").read_text().splitlines()) for f in (folder, reference)]
    assert rows[0] == rows[1]


@pytest.mark.slow
def test_eight_devices_equal_one_and_exchange_only_what_they_must(one_device, tmp_path):
    with started(8, ["-m", "tests.parallel_cases", tmp_path / "out"]) as processes:
        ended(processes)
    results = pickle.loads((tmp_path / "out").read_bytes())
    assert_same(results, one_device)
    programs = results["programs"]
    assert programs["victims"] == []
    assert sum(programs["one training"]) >= programs["parameters"]
    assert sum(programs["crafting"]) == programs["parameters"]
    assert programs["lowered"] == [(("tpu",), 8), (("cuda",), 8)] * 2


@pytest.mark.slow
def test_two_hosts_equal_one_device_and_each_reads_its_share(one_device, tmp_path):
    address = loopback()
    commands = (["-m", "tests.parallel_cases", tmp_path / n, address, 2, n] for n in "01")
    with started(2, *commands) as processes:
        ended(processes)
    both = [pickle.loads((tmp_path / n).read_bytes()) for n in "01"]
    for results in both:
        assert_same(results, one_device)
    # Each epoch, the first has 6, 6 and 3 of the batches, and the second 4, 4 and only padding.
    assert all(results["read"] < 0.8 * 2 * 23 for results in both)


@pytest.mark.slow
def test_two_hosts_write_one_folder_through_sigterm_and_the_loss_of_one(reference, tmp_path):
    folder = tmp_path / "run"
    with started(2, *two_hosts(folder, *TRIAL)) as processes:
        wait_for(folder, "checkpoints/crafting-2/*[0-9]", processes)
        processes[1].terminate()
        assert all("SIGTERM" in error for _, error in ended(processes, 143))
    with started(2, *two_hosts(folder, *TRIAL)) as processes:
        wait_for(folder, "checkpoints/m3-2/2", processes)
        processes[1].kill()
        _, error = processes[0].communicate(timeout=600)
        assert "crafting: resuming at step" in error
        assert processes[0].returncode != 0
        assert "lost touch" in error or "distributed service" in error  # JAX may notice first.
    with started(2, *two_hosts(folder, *TRIAL)) as processes:
        (summary, progress), silence = ended(processes)
    assert "resuming at step" in progress
    assert "crafting" not in progress
    assert "Report:" in summary
    assert "Report:" not in silence[0] and "done in" not in silence[1]
    assert not (tmp_path / "run-other").exists()
    environment = read_json(folder / "config.json")["environment"]
    assert (environment["device_count"], environment["process_count"]) == (4, 2)
    assert_same_run(folder, reference)


@pytest.mark.slow
def test_the_strong_recipe_on_two_hosts_equals_one_device(tmp_path, cache_dir):
    flags = [*TRIAL, "--recipe=strong", "--ensemble=2", "--bases=aligned"]
    gtdp(*flags, "--workdir", tmp_path / "one", "--cache-dir", cache_dir)
    with started(2, *two_hosts(tmp_path / "run", *flags)) as processes:
        ended(processes)
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["crafting-2/9", "m3-2/2"])
def test_a_run_on_four_devices_resumes_on_one(moment, reference, tmp_path, capsys):
    flags = [*TRIAL, "--workdir", tmp_path / "run", "--cache-dir", tmp_path / "cache"]
    with started(4, ["run.py", *flags]) as processes:
        wait_for(tmp_path / "run/checkpoints", moment, processes)
    gtdp(*flags)
    assert "resuming at step" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "message"),
    [(["--seed=1"], "differ in seed: 0 in process 0, and 1"), (["--target=none"], "not exist")],
)
def test_hosts_that_differ_all_stop_with_the_cause(second, message, tmp_path):
    with started(1, *two_hosts(tmp_path / "run", *TRIAL, second=second)) as processes:
        assert all(message in error for _, error in ended(processes, 2))
    assert not (tmp_path / "run").exists()


def test_sigterm_saves_the_step_that_it_came_in(tmp_path, capsys, cache_dir, monkeypatch):
    flags = ["--task=train", *TINY, "--seed=77", "--workdir", tmp_path, "--cache-dir", cache_dir]
    pick, calls = sharding.Dealt.pick, iter(range(1000))

    def signalled(self, part):
        if next(calls) == 6:  # Four calls time a step, for the estimate.
            signal.raise_signal(signal.SIGTERM)
        return pick(self, part)

    monkeypatch.setattr(sharding.Dealt, "pick", signalled)
    with pytest.raises(SystemExit) as stop:
        gtdp(*flags)
    assert stop.value.code == 143
    gtdp(*flags)
    assert "resuming at step 3 of 4" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_steps_that_an_accelerator_takes_lower_for_it(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform.replace("cuda", "gpu"))
    assert not backend.on_cpu()
    model = models.Classifier(models.ResNet18(width=8), dtype="bfloat16")
    key, images, labels = jax.random.key(0), np.zeros((16, 16, 16, 3), np.uint8), np.zeros(16, int)
    trainer = training.Trainer(model, training.Recipe(), images.shape, parallel_cases.AUGMENT)
    crafter = Crafter(augment=parallel_cases.AUGMENT, chunk_size=8)
    state = jax.eval_shape(trainer.init, key)
    apply_fn, params = training.as_function(model, state.variables)
    crafting = jax.eval_shape(crafter.init, key, images), [Surrogate(apply_fn, params, params)]
    for step, inputs in (trainer.step, [state]), (crafter.step, crafting):
        exported = jax.export.export(jax.jit(step), platforms=[platform])
        module = exported(key, *inputs, images, labels).mlir_module()
        assert "stablehlo.convolution" in module
        assert "stablehlo.custom_call" not in module


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator=127.0.0.1:1"], "all of --coordinator"),
        (["--coordinator=127.0.0.1", "--num-processes=2", "--process-id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num-processes=2", "--process-id=2"], "below 2"),
    ],
)
def test_a_bad_launch_is_refused(flags, message, capsys):
    assert message in failure(capsys, 2, *flags)
