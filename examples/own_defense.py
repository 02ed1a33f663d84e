"""A defence of your own, joined to one of ours.

The command line takes it too: `--defense examples.own_defense:drop_hardest=0.05+jpeg`.
"""

import jax
import numpy as np
import optax

from gtdp_jax import defenses, models, training
from gtdp_jax.data_pipelines import shapes


def drop_hardest(fraction: float = 0.1) -> defenses.Defense:
    """Trains once, drops the images of highest loss, and trains anew."""

    def keep(evidence: defenses.Evidence) -> np.ndarray:
        losses = optax.softmax_cross_entropy_with_integer_labels(evidence.logits, evidence.labels)
        return np.asarray(losses <= np.quantile(losses, 1 - fraction))

    return defenses.Defense(keep=keep)


def main(train_size: int = 1280, epochs: int = 6) -> None:
    data = shapes.load(train_size, 10)
    images, labels = data.train
    wrong = np.arange(train_size) < train_size // 10
    labels = np.where(wrong, (labels + 5) % 10, labels)

    model = models.Classifier(models.SmallNet(), len(data.classes), data.mean, data.std)
    trainer = training.Trainer(model, training.Recipe(0.02, 64, epochs, drops=None), images.shape)
    defense = drop_hardest(0.1) + defenses.cutout()
    _, kept = defense.fit(trainer, jax.random.key(0), images, labels)
    caught, lost = np.mean(~kept[wrong]), np.mean(~kept[~wrong])
    print(f"Dropped {caught:.0%} of the mislabelled images, and {lost:.0%} of the rest")


if __name__ == "__main__":
    main()
