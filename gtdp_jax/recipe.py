"""An optimiser, its schedule, and the length of training."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax


@dataclass(frozen=True)
class Recipe:
    """SGD with Nesterov momentum and weight decay. The defaults are the paper's for ResNet-18.

    Attributes:
        drops: the fractions of training at which the rate falls tenfold, so that they keep their
            places when `epochs` changes. None gives one cycle instead: up to `learning_rate` over
            the first quarter, then down to zero.
        adam: AdamW in place of SGD, with `momentum` as its first decay rate.
    """

    learning_rate: float = 0.1
    batch_size: int = 128
    epochs: int = 40
    drops: tuple[float, ...] | None = (14 / 40, 24 / 40, 35 / 40)
    momentum: float = 0.9
    weight_decay: float = 5e-4
    adam: bool = False
    nesterov: bool = True

    def steps_per_epoch(self, size: int) -> int:
        """The last, short batch counts."""
        return -(-size // self.batch_size)

    def steps(self, size: int) -> int:
        return self.epochs * self.steps_per_epoch(size)

    def schedule(self, size: int) -> optax.Schedule:
        """The learning rate at each step, on a training set of `size` images."""
        steps = self.steps(size)
        if self.drops is None:
            knots, heights = jnp.array([0, 0.25, 1]), jnp.array([0, self.learning_rate, 0])
            return lambda step: jnp.interp((step + 0.5) / steps, knots, heights)
        drops = jnp.array([max(1, round(drop * steps)) for drop in self.drops])
        return lambda step: self.learning_rate * 0.1 ** jnp.sum(step >= drops)

    def optimiser(self, size: int) -> optax.GradientTransformation:
        if self.adam:
            return optax.adamw(self.schedule(size), self.momentum, weight_decay=self.weight_decay)
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.sgd(self.schedule(size), self.momentum, nesterov=self.nesterov),
        )
