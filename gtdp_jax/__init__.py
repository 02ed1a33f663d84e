"""Gradient-matching data poisoning (G-TDP), and UPSET and ANGRI, in JAX.

The names below load on first use, so that `gtdp --help` does not wait for JAX.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gtdp_jax.backend import compiler_options
    from gtdp_jax.distances import d_add, d_cos, d_ed, d_mul
    from gtdp_jax.evasion.metrics import (
        confidence,
        fidelity_score,
        misclassification_rate,
        targeted_fooling_rate,
    )
    from gtdp_jax.evasion.objective import fooling_loss
    from gtdp_jax.gradients import mean_gradient, per_sample_gradients, reduce_per_sample_gradients
    from gtdp_jax.poisoning.objective import matching_loss
    from gtdp_jax.tasks.generators import load_generator

__version__ = "0.4.0"

# `models` and `data_pipelines` are folders beside this package, which a checkout reaches through
# symbolic links. Where Git cannot make those, as on Windows, it writes plain files in their place.
if Path(__file__).with_name("models").is_file():
    __path__.append(str(Path(__file__).parent.parent))

__all__ = [
    "compiler_options",
    "confidence",
    "d_add",
    "d_cos",
    "d_ed",
    "d_mul",
    "fidelity_score",
    "fooling_loss",
    "load_generator",
    "matching_loss",
    "mean_gradient",
    "misclassification_rate",
    "per_sample_gradients",
    "reduce_per_sample_gradients",
    "targeted_fooling_rate",
]
_HOMES = (
    "backend", "distances", "gradients", "poisoning.objective", "evasion.objective",
    "evasion.metrics", "tasks.generators",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
