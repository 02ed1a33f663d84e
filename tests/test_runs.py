"""Runs are never lost: kills, locks, full disks, divergence and the shared caches."""

import os
import resource
import subprocess
import sys
import time

import filelock
import jax
import jax.numpy as jnp
import pytest

from gtdp_jax import d_ed, loop, sharding
from gtdp_jax.poisoning import whitening
from gtdp_jax.runs import cache, checkpoints, files
from gtdp_jax.tasks import catalog, classifiers, seeds
from tests.helpers import TINY, TINY_GTDP, cache_without_models, failure, gtdp, outputs


@pytest.fixture
def fresh(tmp_path, cache_dir):
    """Flags for a new run folder and a cache with no models, but the session's programs."""

    def flags(name):
        cache = cache_without_models(tmp_path / f"{name}-cache", cache_dir)
        return ["--workdir", tmp_path / name, "--cache-dir", cache]

    return flags


def command(*flags):
    return [sys.executable, "-c", "from gtdp_jax.cli import main; main()", *map(str, flags)]


def test_killed_again_and_again_a_run_ends_bit_for_bit_the_same(fresh, tmp_path, capsys):
    gtdp(*TINY_GTDP, *fresh("calm"))
    flags = [*TINY_GTDP, *fresh("killed"), "--checkpoint-seconds", 0]
    for moment in "checkpoints/surrogate-0/2*", "checkpoints/retraining-*/2*", "victims/small-1*":
        with subprocess.Popen(command(*flags), stderr=subprocess.DEVNULL) as process:
            while not any((tmp_path / "killed").glob(moment)):
                assert process.poll() is None
                time.sleep(0.002)
            process.kill()
    assert (tmp_path / "killed/poisons.npz").exists()
    gtdp(*flags)
    assert "small-0: already trained" in capsys.readouterr().err
    assert outputs(tmp_path / "killed") == outputs(tmp_path / "calm")


@pytest.mark.parametrize("together", [1, 2])
def test_stopped_at_every_write_a_run_ends_bit_for_bit_the_same(
    together, fresh, tmp_path, monkeypatch
):
    monkeypatch.setattr(classifiers, "side_by_side", lambda: together)
    gtdp(*TINY_GTDP, *fresh("calm"))
    flags = [*TINY_GTDP, *fresh("stopped"), "--checkpoint-seconds", 0]
    staged, seen = files.staged, set()

    def stop_once(path):
        if path not in seen:
            seen.add(path)
            raise KeyboardInterrupt
        return staged(path)

    monkeypatch.setattr(files, "staged", stop_once)
    for _ in range(100):
        try:
            gtdp(*flags)
            break
        except SystemExit as stop:
            assert stop.code == 130
    assert len(seen) > 25
    assert outputs(tmp_path / "stopped") == outputs(tmp_path / "calm")


def test_a_strong_run_whitens_each_surrogate_and_resumes_bit_for_bit(fresh, tmp_path, monkeypatch):
    flags = [*TINY_GTDP, "--model=m3", "--recipe=strong", "--bases=aligned", "--ensemble=2"]
    gtdp(*flags, *fresh("calm"))
    flags += [*fresh("stopped"), "--checkpoint-seconds", 0]
    measure, calls = whitening.measure, []

    def stop_after_retraining(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(whitening, "measure", stop_after_retraining)
    with pytest.raises(SystemExit):
        gtdp(*flags)
    gtdp(*flags)
    assert len(calls) == 5
    assert outputs(tmp_path / "stopped") == outputs(tmp_path / "calm")


def test_other_settings_a_live_run_and_a_strangers_files_are_refused(fresh, tmp_path, capsys):
    flags = ["--task=train", *TINY, *fresh("run")]
    gtdp(*flags)
    finished = (tmp_path / "run/results.json").read_bytes()
    assert "seed 0, not 1" in failure(capsys, 2, *flags, "--seed=1")
    with filelock.FileLock(tmp_path / "run/.lock"):
        assert "live run" in failure(capsys, 2, *flags)
    gtdp(*flags)
    assert (tmp_path / "run/results.json").read_bytes() == finished

    (tmp_path / "mine/checkpoints").mkdir(parents=True)
    assert "other work" in failure(capsys, 2, *flags, "--workdir", tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["checkpoints"]


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(
    fresh, tmp_path, capsys, monkeypatch
):
    flags, save = (
        ["--task=train", *TINY, *fresh("run"), "--checkpoint-seconds", 0],
        checkpoints.save,
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk_at_step_two(path, tree):
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (20_000 if path.parent.stem == "2" else limits[0], limits[1])
        )
        try:
            save(path, tree)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", fill_the_disk_at_step_two)
        assert "File too large" in failure(capsys, 1, *flags)
    gtdp(*flags)
    assert "resuming at step 1" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_is_never_saved(fresh, tmp_path, capsys, monkeypatch):
    flags, run = ["--task=train", *TINY, *fresh("run"), "--checkpoint-seconds", 0], loop.run

    def diverge_at_step_two(*arguments):
        for done, [state] in run(*arguments):
            broken = state._replace(loss=state.loss * (jnp.nan if done == 2 else 1))
            yield done, sharding.Dealt(sharding.Layout(), [broken], 1)

    monkeypatch.setattr(loop, "run", diverge_at_step_two)
    assert "stopped being finite by step 2" in failure(capsys, 1, *flags)
    assert [path.name for path in (tmp_path / "run/checkpoints/small").iterdir()] == ["1"]
    assert not [path for path in (tmp_path / "run-cache/models").iterdir() if path.is_dir()]


def test_a_matching_loss_that_is_not_finite_gives_no_poisons(fresh, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(catalog.LOSSES, "mul", lambda p, t: jnp.log(-d_ed(p, t)))
    assert "matching loss stopped being finite" in failure(capsys, 1, *TINY_GTDP, *fresh("run"))
    assert not (tmp_path / "run/poisons.npz").exists()


def test_surrogates_and_victims_never_share_a_seed():
    streams = [seeds.victim(n) for n in range(4)]
    streams += [seeds.surrogate(m, r, t) for m in range(2) for r in range(2) for t in range(2)]
    keys = {jax.random.key_data(seeds.key(seed, s)).tobytes() for seed in range(3) for s in streams}
    assert len(keys) == 36


def test_the_cache_drops_the_least_recently_used_but_nothing_in_use(tmp_path):
    store, (a, b, c, d) = cache.ModelCache(tmp_path, 250_000), (letter * 64 for letter in "abcd")

    def use(key):
        with store.entry(key, on_wait=pytest.fail) as path:
            if not path.exists():
                files.write_bytes(path / key, bytes(100_000))
        time.sleep(0.02)

    def kept():
        return sorted(path.name for path in tmp_path.glob("models/*/*"))

    for key in a, b, a, c:
        use(key)
    assert kept() == [a, c]
    with store.entry(a, on_wait=pytest.fail) as path:
        os.utime(path, (0, 0))
        use(d)
        assert a in kept()


def test_a_broken_compiled_program_is_replaced(tmp_path):
    def compile_afresh():
        def triple(x):
            return 3 * x

        with cache.cached_compilation(tmp_path):
            assert jax.jit(triple)(2) == 6

    compile_afresh()
    [entry] = (tmp_path / "programs").glob("jit_triple-*")
    entry.write_bytes(entry.read_bytes()[:50])
    compile_afresh()
    assert entry.stat().st_size > 50
    assert (tmp_path / "programs").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_pair_of_models_checkpointed_together_resumes(fresh, tmp_path, capsys, monkeypatch):
    """As format 1 holds them on a GPU: both states in one series, named a+b."""
    gtdp(*TINY_GTDP, *fresh("calm"))
    flags, save = [*TINY_GTDP, *fresh("paired"), "--checkpoint-seconds", 0], checkpoints.Series.save
    states = []

    def save_as_a_pair(series, step, tree):
        if series._path.name not in ("small-0", "small-1"):
            return save(series, step, tree)
        states.extend(tree)
        if len(states) == 2:
            save(checkpoints.Series(series._path.with_name("small-0+small-1")), step, states)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(classifiers, "side_by_side", lambda: 2)
        patch.setattr(checkpoints.Series, "save", save_as_a_pair)
        gtdp(*flags)
    gtdp(*flags)
    assert "small-1: resuming at step 1" in capsys.readouterr().err
    assert outputs(tmp_path / "paired") == outputs(tmp_path / "calm")
