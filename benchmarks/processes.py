"""Runs each implementation in a process of its own, as its users would."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SIDES = ("ours", "published", "tuned")


def environment(side: str) -> dict[str, str]:
    variables = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # They share a GPU.
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])
    if side == "tuned":  # What `backend.reuse_cpu_memory` does for us helps PyTorch as much.
        variables |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    return variables


class Worker:
    """One side's `benchmarks.steps`."""

    def __init__(self, side: str):
        self._side = side
        self._turn = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.steps", side],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(side),
            text=True,
        )

    def seconds(self, request: dict[str, Any]) -> float:
        assert self._process.stdout is not None
        with self._turn, contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
            if answer := self._process.stdout.readline():
                return float(answer)
        raise RuntimeError(f"{self._side} failed on {request}; its error is above")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class Finished(NamedTuple):
    seconds: float
    peak_megabytes: float  # Of host memory.
    output: str


def python(arguments: Sequence[object], side: str = "ours") -> Finished:
    """Times a whole Python process."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, env=environment(side))
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()[-2000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Finished(seconds, usage.ru_maxrss * unit / 1e6, output.read())


def gtdp(flags: Sequence[object], workdir: Path, cache: Path) -> tuple[Finished, dict[str, Any]]:
    """Times the command line, and reads the results that it wrote."""
    finished = python([ROOT / "run.py", *flags, "--workdir", workdir, "--cache-dir", cache])
    return finished, json.loads((workdir / "results.json").read_text())


def write_json(path: Path | None, value: Any) -> None:
    if path is not None:
        write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def write_bytes(path: Path, content: bytes) -> None:
    """A process that is stopped part of the way leaves the earlier file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
