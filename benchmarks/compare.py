"""Times ours beside two PyTorch baselines, interleaved in one run.

python benchmarks/compare.py --json FILE [--only NAME...] [--data-dir CIFAR10] [--target PHOTOS]
"""

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import processes
from benchmarks.processes import SIDES, Worker

POISONED = (
    "small", "convnet64", "vgg11", "resnet18", "resnet18_224", "mobilenet_v2", "levit384",
    "swin_v2",
)  # fmt: skip
EVADED = ("m1", "c1")  # Their rows are a generator's training step against them.
MODELS = (*POISONED, *EVADED)
TRIAL = "cifar10-small"
BATCHES = {"small": 64, "levit384": 512, "swin_v2": 256}
# On these, double backward at the usual sizes would leave the other processes no memory.
HEAVY = ("resnet18_224", "mobilenet_v2", "swin_v2")
TINY = ["--train-size", 128, "--test-size", 64, "--epochs", 1]
Row = dict[str, Any]


def machine() -> dict[str, Any]:
    """Asked of another process, so that this one holds no GPU memory."""
    script = (
        "import json, os, torch; from gtdp_jax.runs.folder import environment; "
        "print(json.dumps(environment() | {'torch': torch.__version__, 'cores': os.cpu_count(), "
        "'torch_on_gpu': torch.cuda.is_available()}))"
    )
    found = json.loads(processes.python(["-c", script]).output)
    if found["torch_on_gpu"] != (found["backend"] == "gpu"):
        raise RuntimeError("JAX and PyTorch are on different devices, so times would not compare.")
    return found


class Job(NamedTuple):
    side: str
    model: str
    kind: str  # "train" or "craft", or a variant of ours such as "craft-library".


def step_rows(models: Sequence[str], on_gpu: bool, repeats: int, tiny: bool) -> Iterator[Row]:
    """Seconds per step. Each of our variants stands beside PyTorch's one way to do that step."""

    def kinds(model: str) -> list[str]:
        if model in EVADED:
            return ["upset", "angri"]
        variants = ["craft-library", *(["train-victims"] if on_gpu else [])]
        return ["train", "craft", *(variants if model in POISONED[:4] else [])]

    def batch(model: str) -> int:
        return 8 if tiny else 32 if model in HEAVY and not on_gpu else BATCHES.get(model, 128)

    def poisons(model: str) -> int:
        if on_gpu:
            return 8 if tiny else 128 if model in HEAVY else 500
        return 8 if tiny else 32 if model in HEAVY else 128

    def seconds(job: Job) -> float:
        sizes = {"batch": batch(job.model), "poisons": poisons(job.model)}
        sizes["epoch"] = 2 if tiny else 20 if job.model in HEAVY else 100
        return workers[owner(job)].seconds({"model": job.model, "kind": job.kind, **sizes})

    def owner(job: Job) -> tuple[str, str]:
        # Ours share a process: XLA picks kernels by timing them, which a second XLA would upset.
        return job.side, "" if job.side == "ours" else job.model

    jobs = [
        Job(side, model, kind)
        for model in models
        for side in SIDES
        for kind in (kinds(model) if side == "ours" else kinds(model)[:2])
    ]
    with contextlib.ExitStack() as stack:
        workers = {
            key: stack.enter_context(contextlib.closing(Worker(key[0])))
            for key in dict.fromkeys(map(owner, jobs))
        }
        with ThreadPoolExecutor(len(jobs) if on_gpu else 1) as pool:
            first_call = dict(zip(jobs, pool.map(seconds, jobs), strict=True))
        rounds = [{job: seconds(job) for job in jobs} for _ in range(1 + repeats)]

    for model, kind in [job[1:] for job in jobs if job.side == "ours"]:
        plain = kind.partition("-")[0]
        compared = [Job(side, model, kind if side == "ours" else plain) for side in SIDES]
        # The first round finishes the warming up.
        times = {job.side: [sample[job] for sample in rounds[1:]] for job in compared}
        yield {
            "name": f"{model}/{kind}",
            **{side: statistics.median(values) for side, values in times.items()},
            "spread": {side: [min(values), max(values)] for side, values in times.items()},
            "first_call": {job.side: first_call[job] for job in compared},
            "images": poisons(model) if plain == "craft" else batch(model),
            "n": repeats,
        }


def trial_row(data_dir: Path | None, target: Path | None, tiny: bool) -> Row:
    """One whole process per side, with nothing cached. Then ours again, with its programs only."""
    from PIL import Image

    from gtdp_jax.data_pipelines import cifar10
    from gtdp_jax.tasks.settings import Settings

    if data_dir is None:
        data_dir = Settings().cache_dir / "data"
        if cifar10.find(data_dir) is None:
            cifar10.download(data_dir)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if target is None:  # What the photos show does not affect the time.
            target, test = scratch / "photos", cifar10.load(data_dir).test
            target.mkdir()
            for number, image in enumerate(test.images[test.labels == 1][:36]):
                Image.fromarray(image).save(target / f"{number}.png")
        flags = ["--preset", TRIAL, "--data-dir", data_dir, "--target", target]
        flags += [*TINY, "--steps", 2, "--victim-runs", 1] if tiny else []

        cold, results = processes.gtdp(flags, scratch / "first", scratch / "cache")
        runs = {"ours": cold} | {
            side: processes.python(["-m", "benchmarks.torch_trial", side, *flags], side)
            for side in SIDES[1:]
        }
        shutil.rmtree(scratch / "cache" / "models")
        warm, again = processes.gtdp(flags, scratch / "second", scratch / "cache")
    scored = {side: json.loads(runs[side].output) for side in SIDES[1:]}
    return {
        "name": f"{TRIAL}/trial",
        **{side: run.seconds for side, run in runs.items()},
        "n": 1,
        "peak_megabytes": {side: run.peak_megabytes for side, run in runs.items()},
        "phases": results["seconds"],
        "second_run": {"seconds": warm.seconds, "phases": again["seconds"]},
        "scores": {"ours": {k: results["rows"][0][k]["mean"] for k in scored["tuned"]}, **scored},
    }


def rows(options: argparse.Namespace, on_gpu: bool) -> Iterator[Row]:
    models = [name for name in options.only if name != TRIAL]
    # A GPU's host has the cores to compile every model at once; a laptop has not the memory.
    for group in [models] if on_gpu and models else [[model] for model in models]:
        yield from step_rows(group, on_gpu, options.repeats, options.tiny)
    if TRIAL in options.only:
        yield trial_row(options.data_dir, options.target, options.tiny)


def describe(row: Row) -> str:
    cells = [f"{side} {row[side]:.4g} s ({row[side] / row['ours']:.2f}x)" for side in SIDES[1:]]
    return f"{row['name']:<24} ours {row['ours']:.4g} s   " + "   ".join(cells)


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--json", type=Path, help="rewritten after each measurement")
    flags.add_argument("--only", nargs="+", choices=[*MODELS, TRIAL], default=[*MODELS, TRIAL])
    flags.add_argument("--repeats", type=int, default=5)
    flags.add_argument("--data-dir", type=Path, help="CIFAR-10; by default it is downloaded")
    flags.add_argument("--target", type=Path, help="photos of a car; by default, test images")
    flags.add_argument("--tiny", action="store_true", help="only to see that everything runs")
    return flags


def main() -> None:
    options = parser(__doc__).parse_args()
    report: dict[str, Any] = {"machine": machine(), "tiny": options.tiny, "rows": []}
    for row in rows(options, report["machine"]["backend"] == "gpu"):
        print(describe(row), flush=True)
        report["rows"].append(row)
        processes.write_json(options.json, report)


if __name__ == "__main__":
    main()
