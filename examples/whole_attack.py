"""Algorithm 1 from the library's parts, on the synthetic data: craft, train a victim, score it."""

import jax
import numpy as np

from gtdp_jax import backend, models, training
from gtdp_jax.augment import RandomShift
from gtdp_jax.data_pipelines import shapes, targets
from gtdp_jax.poisoning.bases import random_bases, substitute
from gtdp_jax.poisoning.crafting import Crafter, Surrogate, aim
from gtdp_jax.poisoning.search import Search


def main(train_size: int = 2560, epochs: int = 8, steps: int = 60) -> None:
    data = shapes.load(train_size, 10)
    images, labels = data.train
    mug, can = data.classes.index("mug"), data.classes.index("can")
    target = shapes.target(mug, 0)
    known = targets.evenly_spaced(target, 10)
    indices = random_bases(np.random.default_rng(0), labels, can, train_size // 20)

    model = models.Classifier(models.SmallNet(), len(data.classes), data.mean, data.std)
    augment = RandomShift(data.mean)
    recipe = training.Recipe(learning_rate=0.1, batch_size=64, epochs=epochs, drops=None)
    trainer = training.Trainer(model, recipe, images.shape, augment)
    surrogate_key, crafting_key, victim_key = jax.random.split(jax.random.key(0), 3)
    jitted_aim = backend.jit(aim)

    def train_surrogates(restart: int, retraining: int, poisons: jax.Array) -> list[Surrogate]:
        key = jax.random.fold_in(surrogate_key, retraining)
        variables = trainer.fit(key, substitute(images, indices, np.asarray(poisons)), labels)
        return [jitted_aim(*training.as_function(model, variables), target.images[known], can)]

    search = Search(Crafter(epsilon=16 / 255, steps=steps, augment=augment), retrains=1)
    poisons = search.craft(crafting_key, train_surrogates, images[indices], labels[indices])

    poisoned = substitute(images, indices, np.asarray(poisons))
    for name, training_images in ("victim", poisoned), ("control", images):
        variables = trainer.fit(victim_key, training_images, labels)
        verdicts = training.predict(model, variables, target.images[~known]).argmax(-1)
        print(f"{name}: {np.mean(verdicts == can):.0%} of held-out views (synthetic) are a can")


if __name__ == "__main__":
    main()
