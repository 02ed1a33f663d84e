"""One module per --task, and what they share. Only this layer knows names and progress bars."""

import importlib
import re

from gtdp_jax.errors import InputError, RunError
from gtdp_jax.tasks.settings import EvasionSettings, Settings

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory|bad_alloc|can't start new thread")


def run(settings: Settings) -> None:
    """Imports the task, and with it JAX, and runs it."""
    from gtdp_jax.data_pipelines.dataset import DataError
    from gtdp_jax.tasks import old_runs

    module = "evasion" if isinstance(settings, EvasionSettings) else settings.task
    try:
        importlib.import_module(f"{__name__}.{module}").run(old_runs.adopt(settings))
    except DataError as error:
        raise InputError(error) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise RunError(
                "there is not enough memory. Lower --image-size, --batch-size, --chunk-size or "
                "--train-size."
            ) from error
        raise
