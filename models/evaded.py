"""The classifiers that UPSET and ANGRI attack: M1 to M4 for MNIST, and C1 to C4 for CIFAR-10."""

import functools

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .layers import HE, Conv, dense, leaky, max_pool

_Conv = functools.partial(Conv, use_bias=True, kernel_init=HE)


def _dropout(x: jax.Array, train: bool, rate: float = 0.5) -> jax.Array:
    return nn.Dropout(rate)(x, deterministic=not train)


class DigitConvNet(nn.Module):
    """M1 and M4; at width 64, M2. Its pooling has stride 1, as printed."""

    width: int = 32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_Conv(self.width, padded=False, name="conv1")(x))
        x = nn.relu(max_pool(_Conv(2 * self.width, padded=False, name="conv2")(x), 2, stride=1))
        return _dropout(nn.relu(dense(x.reshape(len(x), -1), 4 * self.width, "dense1")), train)


class DigitMlp(nn.Module):
    """M3."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for number, width in enumerate((512, 256), 1):
            x = _dropout(nn.relu(dense(x, width, f"dense{number}")), train)
        return x


class _Block(nn.Module):
    """A pre-activation residual block, with batch normalisation or with dropout in its place."""

    width: int
    stride: int
    dropout: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def activate(x: jax.Array, name: str) -> jax.Array:
            return nn.relu(
                _dropout(x, train, 0.3) if self.dropout else BatchNorm(name=name)(x, train)
            )

        y = _Conv(self.width, stride=self.stride, name="conv1")(activate(x, "norm1"))
        # Each block starts as the identity, which lets C2 train without normalisation.
        y = _Conv(self.width, kernel_init=nn.initializers.zeros, name="conv2")(activate(y, "norm2"))
        if x.shape != y.shape:
            x = Conv(self.width, size=1, stride=self.stride, name="shortcut_conv")(x)
        return x + y


class ResidualNet(nn.Module):
    """C1; with `dropout`, C2. The blocks' widths are ours."""

    dropout: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _Conv(64, size=7, stride=2, name="stem_conv")(x)
        x = _dropout(x, train) if self.dropout else BatchNorm(name="stem_norm")(x, train)
        x = _Conv(64, name="conv")(nn.relu(max_pool(x, 3, stride=2, padding=1)))
        for number, width in enumerate((128, 128, 128, 128, 256, 256, 256)):
            x = _Block(width, 2 if number == 4 else 1, self.dropout, name=f"block{number}")(
                x, train
            )
        return nn.relu(BatchNorm(name="top_norm")(x, train)).mean((1, 2))


class DropoutConvNet(nn.Module):
    """C4 by default. `pools` and `dropouts` list the convolutions, from 1, that each follows."""

    widths: tuple[int, ...] = (32, 32, 64, 64)
    pools: tuple[int, ...] = (2, 4)
    dropouts: tuple[int, ...] = (2, 4)
    hidden: int = 512
    leaky: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        activate = leaky if self.leaky else nn.relu
        for number, width in enumerate(self.widths, 1):
            x = _Conv(width, name=f"conv{number}")(x)
            x = activate(max_pool(x, 2) if number in self.pools else x)
            x = _dropout(x, train) if number in self.dropouts else x
        return _dropout(activate(dense(x.reshape(len(x), -1), self.hidden, "dense1")), train)


M1, M2, M3, M4 = DigitConvNet(), DigitConvNet(64), DigitMlp(), DigitConvNet()
C1, C2, C4 = ResidualNet(), ResidualNet(dropout=True), DropoutConvNet()
C3 = DropoutConvNet(
    (32, 32, 64, 128, 256, 128, 64, 32, 16), (2, 5, 7), (4, 5, 6, 8, 9), hidden=256, leaky=True
)
