"""What `--recipe strong` changes in the paper's crafting. docs/results.md has the evidence."""

import dataclasses

from gtdp_jax.poisoning.crafting import Crafter


def strong(crafter: Crafter) -> Crafter:
    """Takes one surrogate at each step, and moves further before it settles.

    Poisons fit a single surrogate long before 250 steps, and then gain nothing on a victim. Taken
    in turns, more surrogates cost their training only, which fewer steps pay for.
    """
    return dataclasses.replace(
        crafter, learning_rate=crafter.epsilon / 2, cosine=True, in_turns=True
    )
