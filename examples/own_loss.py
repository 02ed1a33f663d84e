"""A distance of your own in place of `d_mul`: any function of two gradients will do."""

from typing import Any

import jax
import jax.numpy as jnp

from gtdp_jax import d_cos, models, training
from gtdp_jax.data_pipelines import shapes
from gtdp_jax.poisoning.crafting import Crafter, aim


def layerwise_cosine(poison_gradient: Any, target_gradient: Any) -> jax.Array:
    """Gives every layer the same say, however small its gradient."""
    angles = jax.tree.map(d_cos, poison_gradient, target_gradient)
    return jnp.stack(jax.tree.leaves(angles)).mean()


def main() -> None:
    mug, can = shapes.CLASSES.index("mug"), shapes.CLASSES.index("can")
    train, key = shapes.load(200, 10).train, jax.random.key(0)
    bases = jnp.asarray(train.images[train.labels == can])
    model = models.Classifier(models.SmallNet(widths=(8, 16)))
    variables = jax.jit(model.init)(key, bases / 255)  # Untrained. Use your trained model's.
    views = shapes.target(mug, 0).images[::16]
    surrogate = jax.jit(aim)(*training.as_function(model, variables), views, can)

    crafter = Crafter(steps=30, distance=layerwise_cosine)
    step, state, losses = jax.jit(crafter.step), crafter.init(key, bases), []
    for _ in range(crafter.steps):
        state, info = step(key, state, [surrogate], bases, can)
        losses.append(info.loss)
    print(f"The distance went from {losses[0]:.3g} to {losses[-1]:.3g}")


if __name__ == "__main__":
    main()
