"""Defences against poisoning: image transforms, gradient transforms, and rules for what to keep."""

from gtdp_jax.defenses.defense import Defense, Evidence, Pruning
from gtdp_jax.defenses.epic import epic
from gtdp_jax.defenses.filters import activation_clustering, knn, random_removal, spectral
from gtdp_jax.defenses.images import bit_depth, cutout, gaussian, jpeg, mixup
from gtdp_jax.defenses.noise import dp_sgd, gradient_noise

__all__ = [
    "Defense",
    "Evidence",
    "Pruning",
    "activation_clustering",
    "bit_depth",
    "cutout",
    "dp_sgd",
    "epic",
    "gaussian",
    "gradient_noise",
    "jpeg",
    "knn",
    "mixup",
    "random_removal",
    "spectral",
]
