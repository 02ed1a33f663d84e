"""Someone else's Flax model, Linen or NNX, made to look as the trainer expects."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Foreign(nn.Module):
    """Images in [0, 1] to logits, through the module that `factory` makes.

    Attributes:
        factory: a function or a class. It is given `num_classes` if it has a parameter of that
            name, or one required parameter. With a parameter `rngs`, it makes an NNX module.
        fast_products: let a TPU round the module's float32 products to bfloat16, as it does by
            default, even within a block that asks JAX for more precision.
    """

    factory: Callable[..., Any]
    num_classes: int
    fast_products: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        fast = jax.default_matmul_precision("default")
        with fast if self.fast_products else contextlib.nullcontext():
            return self._logits(images, train)

    @nn.nowrap
    def _logits(self, images: jax.Array, train: bool) -> jax.Array:
        parameters = _parameters(self.factory)
        required = [n for n, p in parameters.items() if p.default is p.empty and n != "rngs"]
        names = ["num_classes"] if "num_classes" in parameters else required[:1]
        arguments = dict.fromkeys(names, self.num_classes)
        if "rngs" in parameters:
            logits = self._call_nnx(arguments, images, train)
        else:
            module = self.factory(**arguments)
            if not isinstance(module, nn.Module):
                raise TypeError(
                    f"it gives a {type(module).__name__}: return a Linen module, or take `rngs` "
                    "and return an NNX module"
                )
            logits = _call(module, images, train)
        expected = (len(images), self.num_classes)
        if getattr(logits, "shape", None) != expected:
            found = getattr(logits, "shape", type(logits).__name__)
            raise ValueError(f"it returns {found}, where logits of shape {expected} are needed")
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def _call_nnx(self, arguments: dict[str, int], images: jax.Array, train: bool) -> Any:
        """Builds the module afresh and puts our variables in it. XLA drops the unused draws."""
        from flax import nnx

        stream = "params" if self.is_initializing() else "dropout" if train else None
        key = self.make_rng(stream) if stream else jax.random.key(0)
        module = self.factory(**arguments, rngs=nnx.Rngs(key))
        statistics = []
        for collection, kind in ("params", nnx.Param), ("batch_stats", nnx.BatchStat):
            for path, theirs in nnx.to_flat_state(nnx.state(module, kind)):
                ours = self.variable(collection, "-".join(map(str, path)), theirs.get_value)
                theirs.set_value(ours.value)
                statistics += [(ours, theirs)] if kind is nnx.BatchStat else []
        (module.train if train else module.eval)()
        logits = _call(module, images, train)
        for ours, theirs in statistics if train else ():
            ours.value = theirs.get_value()
        return logits


def _call(module: Any, images: jax.Array, train: bool) -> Any:
    """Tells the module its mode under whichever of the usual names it takes."""
    modes = dict.fromkeys(("train", "training", "is_training"), train)
    modes |= dict.fromkeys(("deterministic", "use_running_average"), not train)
    taken = _parameters(module.__call__)
    return module(images, **{name: mode for name, mode in modes.items() if name in taken})


def _parameters(fn: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    named = inspect.signature(fn.__init__ if isinstance(fn, type) else fn).parameters  # type: ignore[misc]
    return {
        name: p
        for name, p in named.items()
        if name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
