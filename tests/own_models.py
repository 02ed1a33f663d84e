"""Models as users write them, for --model tests.own_models:NAME."""

import flax.linen as nn
import jax
import optax


class Noisy(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(not training)(nn.Dense(8)(x.reshape(len(x), -1)))
        if training:
            x += 0.01 * jax.random.normal(self.make_rng("noise"), x.shape)
        return nn.Dense(self.classes)(nn.Dropout(0.1, deterministic=not training)(nn.tanh(x)))


def three_classes():
    return Noisy(3)


def not_a_module():
    return len


class Tiny(nn.Module):
    """Quick to compile, and without BatchNorm."""

    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(12)(x[:, ::4, ::4].reshape(len(x), -1) - 0.5))
        return nn.Dense(self.num_classes)(x)


def frozen():
    return optax.scale(0.0)


class Linear(nn.Module):
    """As little to compile as there can be."""

    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1) - 0.5)
