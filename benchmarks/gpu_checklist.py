"""Makes a short time on a GPU count: a queue of ordinary runs, the most valuable first.

python benchmarks/gpu_checklist.py --workdir D --json F --minutes N --data-dir CIFAR10 --target CARS

It stops within the time given, and the same command carries on from there. Each figure goes into
the JSON file as soon as it is measured, and each poison set into a folder beside it. An item that
fails is recorded, the rest go on, and the exit status is 1. `gpu_queue.py` lists the items.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import gpu_queue, processes

_SECONDS_TO_SAVE = 15  # Between SIGTERM, on which a run writes a checkpoint, and the deadline.
_SECONDS_TO_LEAVE = 2


def main() -> None:
    began, flags = time.monotonic(), gpu_queue.parser(__doc__)
    options = flags.parse_args()
    if not 0 < options.minutes < 10**6:
        flags.error("--minutes must be above 0")
    for path in filter(None, (options.data_dir, options.target)):
        if not path.exists():
            flags.error(f"{path} does not exist")
    gpu_queue.read_report(options)
    if options.target is None and not options.tiny:
        print("Without --target, the VGG11 and ResNet-18 trials are left out.", flush=True)

    seconds = 60 * options.minutes
    worker = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu_queue", *sys.argv[1:]],
        env=processes.environment("ours"),
        start_new_session=True,  # So that one signal also reaches the processes that it starts.
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stages = (signal.SIGTERM, _SECONDS_TO_SAVE), (signal.SIGKILL, _SECONDS_TO_LEAVE)
    stopped = False
    for stop, reserve in stages:
        left = began + seconds - min(reserve, seconds * reserve / 60) - time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            worker.wait(max(0, left))
        stopped |= worker.poll() is None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, stop)
    status = worker.wait()
    if status and not stopped:
        sys.exit(status if status > 0 else f"The queue was ended by signal {-status}.")

    gpu_queue.keep_poisons(options)
    report = gpu_queue.read_report(options)
    processes.write_json(options.json, report)
    state = "Stopped in time. The same command carries on" if stopped else "The queue has ended"
    print(f"{state}. {options.json} has {len(report['figures'])} items' figures.")
    if report["failures"]:
        sys.exit(f"These failed, and the same command tries them again: {[*report['failures']]}")


if __name__ == "__main__":
    main()
