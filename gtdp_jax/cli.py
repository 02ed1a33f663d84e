"""Flags, to frozen settings, to a task."""

import dataclasses
import logging
import os
import sys
from collections.abc import Sequence

from gtdp_jax import __version__, tasks
from gtdp_jax.errors import InputError, RunError, Terminated
from gtdp_jax.tasks.flags import parse
from gtdp_jax.tasks.settings import Settings


def main(argv: Sequence[str] | None = None) -> None:
    try:
        settings = parse(sys.argv[1:] if argv is None else argv)
        _run(settings)
    except BrokenPipeError:  # As under `| head`. Python would complain again on closing it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)
    except Terminated:
        print("Saved, and stopped by SIGTERM. The same command resumes.", file=sys.stderr)
        sys.exit(143)


def _run(settings: Settings) -> None:
    import jax

    from gtdp_jax import backend, hosts, sharding
    from gtdp_jax.runs.cache import cached_compilation
    from gtdp_jax.tasks import plugins

    plugins.forget()
    if settings.distributed or settings.coordinator:
        hosts.join(settings.coordinator, settings.num_processes, settings.process_id)
    backend.reuse_cpu_memory()
    hosts.require_joined()
    backend.start_cudnn()
    for name in "absl", "asyncio":  # Orbax logs a traceback per array before it raises.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with (
        hosts.together(),
        cached_compilation(settings.cache_dir),
        sharding.over(jax.devices()),
        backend.true_float32(),
    ):
        versions = {"gtdp-jax": __version__, "jax": jax.__version__}
        hosts.agree(settings.record(incidental=False) | versions)
        workdir = hosts.once(lambda: settings.workdir)()  # Process 0's is the one that counts.
        tasks.run(dataclasses.replace(settings, workdir=workdir))
