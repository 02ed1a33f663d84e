"""One module per --task, and what they share. Only this layer knows names and progress bars."""

import importlib

from gtdp_jax.errors import InputError
from gtdp_jax.tasks.settings import EvasionSettings, Settings


def run(settings: Settings) -> None:
    """Imports the task, and with it JAX, and runs it."""
    from gtdp_jax.data_pipelines.dataset import DataError

    module = "evasion" if isinstance(settings, EvasionSettings) else settings.task
    try:
        importlib.import_module(f"{__name__}.{module}").run(settings)
    except DataError as error:
        raise InputError(error) from error
