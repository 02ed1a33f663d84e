"""An NNX model under the matching loss.

The command line takes it too: `--model examples.nnx_model:Net`.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from gtdp_jax.data_pipelines import shapes
from gtdp_jax.poisoning.crafting import Crafter, aim


class Net(nnx.Module):
    def __init__(self, num_classes: int, rngs: nnx.Rngs):
        self.conv = nnx.Conv(3, 16, (5, 5), strides=4, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8 * 8 * 16, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.gelu(self.norm(self.conv(images - 0.5)))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def main() -> None:
    model = Net(10, nnx.Rngs(0))  # Untrained, to keep the example short. Use your trained one.
    model.eval()
    graph, params, *rest = nnx.split(model, nnx.Param, ...)

    def apply_fn(params: nnx.State, images: jax.Array) -> jax.Array:
        return nnx.merge(graph, params, *rest, copy=True)(images)

    mug, can = shapes.CLASSES.index("mug"), shapes.CLASSES.index("can")
    train = shapes.load(200, 10).train
    bases = jnp.asarray(train.images[train.labels == can])
    surrogate = aim(apply_fn, params, shapes.target(mug, 0).images[::16], can)

    crafter, key = Crafter(steps=30), jax.random.key(0)
    step, state, losses = jax.jit(crafter.step), crafter.init(key, bases), []
    for _ in range(crafter.steps):
        state, info = step(key, state, [surrogate], bases, can)
        losses.append(info.loss)
    print(f"D_mul went from {losses[0]:.3g} to {losses[-1]:.3g}")


if __name__ == "__main__":
    main()
