"""Trains a generator against one classifier or several (Figure 1 of UPSET and ANGRI)."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from gtdp_jax import loop
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.evasion import metrics
from gtdp_jax.evasion.attack import Attack
from gtdp_jax.evasion.objective import fooling_loss
from gtdp_jax.recipe import Recipe
from gtdp_jax.training import PyTree, to_float

# An `apply_fn` and its `params`, as `training.as_function` gives them.
Network = tuple[Partial, PyTree]

PAPER_RECIPE = Recipe(1e-3, epochs=25, drops=None, weight_decay=0, adam=True)


class Goal(NamedTuple):
    """The trade between fooling and distortion.

    Attributes:
        weight: w of equation 4.
        fidelity: if positive, the fidelity score to end at. The weight then adapts as it trains.
    """

    weight: ArrayLike
    fidelity: ArrayLike = 0.0


class GeneratorState(NamedTuple):
    step: jax.Array
    variables: PyTree  # The generator's parameters.
    opt_state: optax.OptState
    goal: Goal
    loss: jax.Array  # [epochs]: each epoch's mean, summed as it goes.
    tfr: jax.Array  # Likewise, and over the classifiers.
    fidelity_score: jax.Array


@dataclass(frozen=True)
class GeneratorTrainer:
    """Pure `init` and `step`. Each image gets a wrong target class, drawn afresh each step.

    Attributes:
        shape: the training set's, `(n, height, width, channels)`.
        price_output: put the generator's output in the loss, as UPSET does. Otherwise it is the
            change to the image after clipping, as in ANGRI.
        loss: takes what `fooling_loss` does.
    """

    attack: Attack
    shape: tuple[int, ...]
    num_classes: int
    recipe: Recipe = PAPER_RECIPE
    price_output: bool = False
    loss: Callable[..., jax.Array] = fooling_loss

    def init(self, key: jax.Array, goal: Goal) -> GeneratorState:
        params = self.attack.init(key, self.shape[1:])
        opt_state = self.recipe.optimiser(self.shape[0]).init(params)
        curves = jnp.zeros((3, self.recipe.epochs))
        return GeneratorState(
            jnp.int32(0), params, opt_state, Goal(*map(jnp.float32, goal)), *curves
        )

    def step(
        self,
        key: jax.Array,
        state: GeneratorState,
        images: jax.Array,
        labels: jax.Array,
        classifiers: Sequence[Network],
    ) -> GeneratorState:
        """One update on one batch. The step number is folded into `key`."""
        images, size = to_float(images), self.shape[0]
        key = jax.random.fold_in(key, state.step)
        offsets = jax.random.randint(key, labels.shape, 1, self.num_classes)
        targets = (labels + offsets) % self.num_classes

        def objective(params: PyTree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            perturbed, output = self.attack.apply(params, images, targets)
            logits = [apply_fn(weights, perturbed) for apply_fn, weights in classifiers]
            residuals = output if self.price_output else 2 * (perturbed - images)
            loss = self.loss(logits, targets, residuals, state.goal.weight)
            fooled = jnp.array([metrics.targeted_fooling_rate(x, targets) for x in logits]).mean()
            return loss, (fooled, metrics.fidelity_score(images, perturbed))

        (loss, (fooled, score)), gradient = jax.value_and_grad(objective, has_aux=True)(
            state.variables
        )
        updates, opt_state = self.recipe.optimiser(size).update(
            gradient, state.opt_state, state.variables
        )
        epoch, share = state.step // self.recipe.steps_per_epoch(size), len(labels) / size
        return GeneratorState(
            step=state.step + 1,
            variables=optax.apply_updates(state.variables, updates),
            opt_state=opt_state,
            goal=self._adapt(state, score),
            loss=state.loss.at[epoch].add(share * loss),
            tfr=state.tfr.at[epoch].add(share * fooled),
            fidelity_score=state.fidelity_score.at[epoch].add(share * score),
        )

    def fit(
        self,
        key: jax.Array,
        images: Images | ArrayLike,
        labels: ArrayLike,
        classifiers: Sequence[Network],
        goal: Goal,
    ) -> PyTree:
        """The generator's parameters after the whole recipe."""
        steps = loop.run(self, [key], images, labels, start=goal, context=(list(classifiers),))
        [(_, [state])] = collections.deque(steps, maxlen=1)
        if not jnp.isfinite(state.loss).all():
            raise FloatingPointError("the generator's loss stopped being finite")
        return state.variables

    def _adapt(self, state: GeneratorState, score: jax.Array) -> Goal:
        """Raises the weight while the images are too distorted, and lowers it while they are not.

        It waits for a tenth of the steps, in which any generator is far off for other reasons.
        """
        weight, fidelity = map(jnp.asarray, state.goal)
        steps = self.recipe.steps(self.shape[0])
        excess = jnp.clip(score / jnp.maximum(fidelity, 1e-9) - 1, -0.2, 0.2)
        active = (fidelity > 0) & (state.step >= steps // 10)
        return Goal(
            weight * jnp.exp(jnp.where(active, min(0.2, 100 / steps) * excess, 0)), fidelity
        )
