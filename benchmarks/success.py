"""Runs a preset over several seeds or objects, and prints the success table of docs/results.md.

python benchmarks/success.py --seeds 0 1 2 3 4
python benchmarks/success.py --seeds 0 --targets cars/a cars/b --preset cifar10-small

One seed serves every target; several are paired with the targets in turn. Other flags go to `gtdp`.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import processes
from gtdp_jax.runs import files

COLUMNS = {
    "success_rate": "Success",
    "clean_success_rate": "Control",
    "margin": "Margin",
    "clean_margin": "Control",
    "collateral_rate": "Others of its class",
    "clean_collateral_rate": "Control",
    "validation_accuracy": "Accuracy",
    "clean_validation_accuracy": "Control",
}


def line(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flags.add_argument("--seeds", type=int, nargs="+", required=True)
    flags.add_argument("--targets", nargs="+")
    flags.add_argument(
        "--out", type=Path, default=Path("runs/success"), help="holds the runs and their cache"
    )
    options, rest = flags.parse_known_args()
    targets = options.targets or [None] * len(options.seeds)

    line("Target", "Seed", "Class", *COLUMNS.values())
    line(*["---"] * (3 + len(COLUMNS)))
    table = []
    for target, seed in zip(targets, itertools.cycle(options.seeds)):
        arguments = [*rest, "--seed", seed, *(["--target", target] if target else [])]
        workdir = options.out / files.fingerprint(arguments)[:10]
        _, results = processes.gtdp(arguments, workdir, options.out / "cache")
        row = results["rows"][0]
        table.append([row[name]["mean"] * (1 if "margin" in name else 100) for name in COLUMNS])
        line(row["target"], seed, results["adversarial_class"], *table[-1])
    line("Mean", "", "", *map(statistics.mean, zip(*table, strict=True)))


if __name__ == "__main__":
    main()
