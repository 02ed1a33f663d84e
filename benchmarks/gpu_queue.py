"""What `gpu_checklist.py` measures, in order of value, and the process that works through it.

python -m benchmarks.gpu_queue [the flags of gpu_checklist.py]

The runs share this one process and one cache, so each program is compiled once.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import compare, processes

Figures = dict[str, Any]

# The published figures, as fractions. G-TDP's are from its Table 1, and the generators' are the
# targeted fooling rates on C1 when they are trained against C1 alone.
PAPER = {
    "vgg11": {"success_rate": 0.8444, "clean_validation_accuracy": 0.8889},
    "resnet18": {"success_rate": 0.9013, "clean_validation_accuracy": 0.9215},
    "c1": {"validation_accuracy": 0.8665},
    "upset": {"tfr": 0.91},
    "angri": {"tfr": 0.94},
}
_GENERATOR_WEIGHTS = {"upset": 0.08, "angri": 0.11}  # Those of the paper's Figure 4.
_TINY_DATA = ["--train-size", 32, "--test-size", 16, "--epochs", 1, "--batch-size", 16]
_TINY_ATTACK = ["--budget", 1 / 32, "--steps", 2, "--retrains", 1, "--victim-runs", 1]
_TINY_SEEDS = 2
_TINY_MODELS = ("small", "m1")  # One of each kind of row. On a CPU, all would take half an hour.
_MOST_FAILURES_IN_A_ROW = 20  # Further seeds would fail in the same way.
_FIRST_TEST_AUTOMOBILE = "test:6"


class Item(NamedTuple):
    name: str
    measure: Callable[[], Figures]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, allow_abbrev=False)
    flags.add_argument("--workdir", type=Path, required=True, help="holds the runs and their cache")
    flags.add_argument("--json", type=Path, required=True, help="rewritten after each figure")
    flags.add_argument("--minutes", type=float, required=True, help="the most that this call takes")
    flags.add_argument("--data-dir", type=Path, help="CIFAR-10; by default it is downloaded")
    flags.add_argument("--target", type=Path, help="a folder of views for each of several cars")
    flags.add_argument("--tiny", action="store_true", help="a rehearsal that a CPU can afford")
    return flags


def items(options: argparse.Namespace) -> Iterator[Item]:
    """The queue. Unless it is a rehearsal, or has no cars to draw from, it never ends."""
    tiny = options.tiny
    cifar10: list[object] = ["--preset", "cifar10"]
    cifar10 += ["--data-dir", options.data_dir] if options.data_dir else []
    cifar10 += _TINY_DATA if tiny else []
    target = options.target or (_FIRST_TEST_AUTOMOBILE if tiny else None)

    def run(name: str, *flags: object, paper: Figures | None = None) -> Item:
        return Item(name, functools.partial(_run, options.workdir, name, flags, paper))

    def trials(seed: int) -> Iterator[Item]:
        for model, recipe in itertools.product(("vgg11", "resnet18"), ("paper", "strong")):
            flags = [*cifar10, "--target", target, "--model", model, "--recipe", recipe]
            # Of 32 training images, some classes have none.
            flags += [*_TINY_ATTACK, "--adversarial-class", "frog"] if tiny else []
            yield run(f"{model}-{recipe}-seed{seed}", *flags, "--seed", seed, paper=PAPER[model])

    demo = [*_TINY_DATA, *_TINY_ATTACK] if tiny else []
    yield run("demo", "--task", "gtdp", "--precision", "bfloat16", *demo)
    yield from trials(0) if target else ()
    yield run("c1", "--task", "train", *cifar10, "--model", "c1", paper=PAPER["c1"])
    for task, weight in _GENERATOR_WEIGHTS.items():
        flags = ["--train-on", options.workdir.absolute() / "c1", "--weight", weight]
        flags += ["--yardsticks", "off"]
        yield run(task, "--task", task, *cifar10, *flags, paper=PAPER[task])
    yield Item("numerical-tests", functools.partial(_numerical_tests, tiny))
    for model in _TINY_MODELS if tiny else compare.MODELS:
        yield Item(f"steps-{model}", functools.partial(_steps, model, tiny))
    if target:
        for seed in range(1, _TINY_SEEDS) if tiny else itertools.count(1):
            yield from trials(seed)


def read_report(options: argparse.Namespace) -> Figures:
    """What earlier calls measured, or an empty report."""
    asked = {"tiny": options.tiny, "target": options.target and options.target.name}
    if not options.json.exists():
        return asked | {"figures": {}, "failures": {}}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        report = json.loads(options.json.read_bytes())
        if all(report[name] == value for name, value in asked.items()):
            return report
    print(
        f"error: {options.json} is not from a checklist with this --tiny and --target. Give "
        "another --json and --workdir.",
        file=sys.stderr,
    )
    sys.exit(2)


def keep_poisons(options: argparse.Namespace) -> None:
    """Copies the poisons crafted so far into a folder beside the figures."""
    for poisons in options.workdir.glob("*/poisons.npz"):
        copy = options.json.with_name(f"{options.json.stem}-poisons") / f"{poisons.parent.name}.npz"
        if not copy.exists():
            processes.write_bytes(copy, poisons.read_bytes())


def _run(workdir: Path, name: str, flags: tuple[object, ...], paper: Figures | None) -> Figures:
    """An ordinary run of the command line, in this process."""
    from gtdp_jax import cli

    words = list(map(str, flags))
    try:
        cli.main([*words, "--workdir", str(workdir / name), "--cache-dir", str(workdir / "cache")])
    except SystemExit as stop:
        if stop.code in (1, 2):
            raise RuntimeError(f"it exited with status {stop.code}; its error is above") from None
        raise
    results, config = (
        json.loads((workdir / name / file).read_bytes()) for file in ("results.json", "config.json")
    )
    rows = [{k: v for k, v in row.items() if not k.startswith("by_")} for row in results["rows"]]
    return results | {
        "rows": rows,
        "command": " ".join(["gtdp", *words]),
        "paper": paper,
        "total_seconds": sum(results["seconds"].values()),
        "environment": config["environment"],
    }


def _numerical_tests(tiny: bool) -> Figures:
    tests = processes.ROOT / "tests" / ("test_losses.py" if tiny else "")
    workers = 0 if tiny else min(8, os.cpu_count() or 1)
    finished = processes.python(
        ["-m", "pytest", tests, "-q", "-m", "numerical and not slow", "-n", workers]
    )
    return {"outcome": finished.output.splitlines()[-1]}


def _steps(model: str, tiny: bool) -> Figures:
    machine = _machine()
    rows = compare.step_rows([model], machine["backend"] == "gpu", 1 if tiny else 5, tiny)
    return {"rows": list(rows), "environment": machine}


_machine = functools.cache(compare.machine)


def main() -> None:
    import jax

    from gtdp_jax import backend

    options = parser(__doc__).parse_args()
    backend.reuse_cpu_memory()  # As the command line would, before the backend starts.
    if jax.default_backend() == "cpu" and not options.tiny:
        parser(__doc__).error("JAX sees no GPU. To rehearse the checklist on a CPU, add --tiny")
    report = read_report(options)
    failures_in_a_row = 0
    for name, measure in items(options):
        if name in report["figures"]:
            continue
        print(f"== {name}", flush=True)
        try:
            report["figures"][name] = measure()
            report["failures"].pop(name, None)
        except Exception as error:  # Time on a GPU is short, so the rest must go on.
            print(f"{name} failed: {error}", flush=True)
            report["failures"][name] = f"{type(error).__name__}: {error}"
        processes.write_json(options.json, report)
        keep_poisons(options)
        failures_in_a_row = failures_in_a_row + 1 if name in report["failures"] else 0
        if failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
            break


if __name__ == "__main__":
    main()
