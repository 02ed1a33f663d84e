"""Everything to check on a GPU, in one command that needs no network.

python benchmarks/gpu_checklist.py --data-dir CIFAR10 --json FILE

The test suite's numerical checks, the comparison with PyTorch, and one full ResNet-18 training.
A part that fails is recorded and the rest go on; the exit status is then 1.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import compare, processes


def main() -> None:
    flags = compare.parser(__doc__)
    flags.add_argument("--cache-dir", type=Path, help="keeps the trained model; by default not")
    options = flags.parse_args()
    if options.data_dir is None:
        flags.error("--data-dir is needed, since nothing is downloaded")
    began = time.monotonic()
    machine = compare.machine()
    on_gpu = machine["backend"] == "gpu"
    if not on_gpu and not options.tiny:
        flags.error("JAX sees no GPU. To try the checklist on a CPU, add --tiny")

    def checks() -> Iterator[dict[str, Any]]:
        pytest = ["-m", "pytest", processes.ROOT / "tests", "-q", "-m", "numerical and not slow"]
        finished = processes.python([*pytest, "-n", min(8, machine["cores"])])
        yield {"name": "numerical checks", "outcome": finished.output.splitlines()[-1]}

    def training() -> Iterator[dict[str, Any]]:
        train = ["--task", "train", "--preset", "cifar10", "--data-dir", options.data_dir]
        with tempfile.TemporaryDirectory() as scratch:
            finished, results = processes.gtdp(
                train + (compare.TINY if options.tiny else []),
                Path(scratch, "run"),
                options.cache_dir or Path(scratch, "cache"),
            )
        yield {
            "name": "resnet18/full-training",
            "accuracy": results["rows"][0]["validation_accuracy"]["mean"],
            "seconds": finished.seconds,
            "phases": results["seconds"],
        }

    report: dict[str, Any] = {"machine": machine, "tiny": options.tiny, "failures": []}
    parts = {"checks": checks(), "training": training(), "rows": compare.rows(options, on_gpu)}
    for name, part in parts.items():
        try:
            for entry in part:
                print(compare.describe(entry) if name == "rows" else entry, flush=True)
                report.setdefault(name, []).append(entry)
                processes.write_json(options.json, report | {"seconds": time.monotonic() - began})
        except RuntimeError as error:
            print(error, flush=True)
            report["failures"].append(str(error))
            processes.write_json(options.json, report | {"seconds": time.monotonic() - began})
    sys.exit(1 if report["failures"] else 0)


if __name__ == "__main__":
    main()
