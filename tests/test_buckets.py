"""Run folders on gs://, against a stand-in in memory that, like a bucket, cannot rename."""

import json
import subprocess
import sys

import pytest
from etils import epath
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from gtdp_jax.runs import files
from tests.helpers import TINY, TINY_GTDP, cache_without_models, failure, gtdp, outputs

RUN = "gs://bucket/run"


class Bucket(MemoryFileSystem):
    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def mv(self, *_, **__):
        raise AssertionError("a bucket renames by copying, which a kill could leave half done")


@pytest.fixture
def bucket(monkeypatch):
    """Every gs:// path leads here, whatever is installed, so nothing looks for credentials."""
    store, remote = Bucket(), type(backend.fsspec_backend)()
    store.store, store.pseudo_dirs, remote.fs = {}, [""], lambda path: store
    choose = property(lambda path: remote if path._uri_scheme else backend.os_backend)
    monkeypatch.setattr(gpath._GPath, "_backend", choose)
    return store


@pytest.mark.slow
def test_a_run_stopped_in_the_middle_of_uploads_ends_as_a_local_one(
    bucket, tmp_path, cache_dir, monkeypatch
):
    flags = [*TINY_GTDP, "--model=m3", "--checkpoint-seconds=0"]
    flags += ["--cache-dir", cache_without_models(tmp_path / "cache", cache_dir), "--cache-size=0"]
    gtdp(*flags, "--workdir", tmp_path / "local")
    copy, moments = files._copy, ["crafting/2/state/", "m3-0/1/state/", "victims/m3-1/variables/"]

    def stop_part_way(source, destination):
        copy(source, destination)
        if moments and moments[0] in str(destination):
            del moments[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "_copy", stop_part_way)
    for _ in range(3):
        with pytest.raises(SystemExit):
            gtdp(*flags, "--workdir", RUN)
    gtdp(*flags, "--workdir", RUN)
    with files.local(epath.Path(RUN)) as folder:
        assert outputs(folder) == outputs(tmp_path / "local")
        assert json.loads((folder / "config.json").read_text())["settings"]["workdir"] == RUN
    assert not [name for name in bucket.store if "partial" in name or "checkpoints" in name]


def test_a_bucket_that_cannot_be_written_is_refused(bucket, capsys, cache_dir, monkeypatch):
    def denied(*_, **__):
        raise PermissionError("403 Forbidden")

    monkeypatch.setattr(bucket, "open", denied)
    flags = [*TINY_GTDP, "--cache-dir", cache_dir, "--workdir", RUN]
    assert "403 Forbidden" in failure(capsys, 2, *flags)


@pytest.mark.parametrize("method", ["open", "exists"])
def test_a_buckets_own_error_stops_the_run_in_one_line(
    method, bucket, capsys, cache_dir, monkeypatch
):
    class HttpError(Exception):
        """Like gcsfs's, it is no OSError."""

    real = getattr(bucket, method)

    def fail_on_the_curves(path, *arguments, **options):
        if "metrics.jsonl" in str(path):
            raise HttpError("Service Unavailable, 503")
        return real(path, *arguments, **options)

    flags = ["--task=train", *TINY, "--model=m3", "--cache-dir", cache_dir, "--workdir", RUN]
    with monkeypatch.context() as patch:
        patch.setattr(bucket, method, fail_on_the_curves)
        assert "Service Unavailable" in failure(capsys, 1, *flags)
    gtdp(*flags)
    assert bucket.exists(f"{RUN}/results.json")


def test_buckets_are_not_reached_through_tensorflow(tmp_path, monkeypatch):
    """It only parses the flag, and asks etils which client it would choose."""
    (tmp_path / "tensorflow.py").write_text("")
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from gtdp_jax import cli\n"
        f"cli.parse(['--workdir', {RUN!r}])\n"
        "from etils.epath import gpath; print(gpath._is_tf_installed())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
