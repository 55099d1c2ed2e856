"""Where an observation says which actions are allowed."""

from collections.abc import Mapping

import jax
from jaxtyping import PyTree


def action_mask(observation: PyTree) -> PyTree:
    """Its entry or attribute of that name, or None."""
    if isinstance(observation, Mapping):
        return observation.get("action_mask")
    return getattr(observation, "action_mask", None)


def mask_leaves(shapes: PyTree) -> list[bool]:
    """For each leaf of an observation, whether it belongs to the mask."""
    found: list[bool] = []

    def look(observation: PyTree) -> None:
        of_mask = jax.tree.leaves(action_mask(observation))
        found.extend(any(leaf is x for x in of_mask) for leaf in jax.tree.leaves(observation))

    jax.eval_shape(look, shapes)  # an attribute may be computed, so it needs arrays
    return found
