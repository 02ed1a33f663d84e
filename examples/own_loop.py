"""The jitted matching loss in a loop of your own, against a model in plain JAX."""

import jax
import jax.numpy as jnp

from gtdp_jax import compiler_options, d_mul, matching_loss, mean_gradient
from gtdp_jax.data_pipelines import shapes


def apply_fn(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    hidden = jnp.tanh((images.reshape(len(images), -1) - 0.5) @ params["hidden"])
    return hidden @ params["output"]


def main() -> None:
    first, second = jax.random.split(jax.random.key(0))
    params = {  # Untrained, to keep the example short. Use your trained model's.
        "hidden": 0.1 * jax.random.normal(first, (32 * 32 * 3, 64)),
        "output": 0.1 * jax.random.normal(second, (64, 10)),
    }
    mug, can = shapes.CLASSES.index("mug"), shapes.CLASSES.index("can")
    train = shapes.load(500, 10).train
    bases = jnp.asarray(train.images[train.labels == can] / 255)
    views = shapes.target(mug, 0).images[::16] / 255
    target_gradient = mean_gradient(apply_fn, params, views, can)

    def objective(delta: jax.Array) -> jax.Array:
        return matching_loss(apply_fn, params, bases + delta, can, target_gradient, distance=d_mul)

    slope = jax.jit(jax.value_and_grad(objective), compiler_options=compiler_options())
    delta, losses = jnp.zeros_like(bases), []
    for _ in range(30):
        loss, gradient = slope(delta)
        delta = jnp.clip(delta - jnp.sign(gradient) / 255, -16 / 255, 16 / 255)
        delta = jnp.clip(bases + delta, 0, 1) - bases
        losses.append(loss)
    print(f"D_mul went from {losses[0]:.3g} to {losses[-1]:.3g}")


if __name__ == "__main__":
    main()
