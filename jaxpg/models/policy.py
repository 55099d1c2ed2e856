"""Fits what a model predicts to the actions: their parts, and the observation's mask."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.distributions import Categorical, MultiCategorical
from jaxpg.masks import action_mask
from jaxpg.models.modules import NetworkPolicy, is_model
from jaxpg.models.protocol import Model, Prediction


@dataclass(frozen=True, eq=False)
class Policy:
    model: Model
    parts: tuple[int, ...]  # the sizes of a multi-discrete action's
    masks: bool

    def init(self, key: Array, observation: PyTree) -> PyTree:
        return self.model.init(key, observation)

    def initial_memory(self) -> PyTree:
        return self.model.initial_memory()

    def predict(self, params: PyTree, memory: PyTree, observation: PyTree) -> Prediction:
        prediction = self.model.predict(params, memory, observation)
        return self.restricted(prediction, self.mask_in(observation))

    def mask_in(self, observation: PyTree) -> PyTree:
        return action_mask(observation) if self.masks else None

    def restricted(self, prediction: Prediction, mask: PyTree) -> Prediction:
        choices: Any = prediction.distribution
        if self.parts and type(choices) is Categorical:
            choices = self._in_parts(choices.logits)
        if mask is not None and choices is not None:
            if not hasattr(choices, "masked"):
                raise ValueError(
                    f"the observation has an action_mask, but {type(choices).__name__} cannot "
                    "apply it: give it a method masked(mask), or pass mask_actions=False"
                )
            choices = choices.masked(mask)
        return prediction._replace(distribution=choices)

    def _in_parts(self, logits: Any) -> MultiCategorical:
        """From one vector of all the logits, or from a row or an entry for each part."""
        if getattr(logits, "shape", None) == (sum(self.parts),):
            logits = jnp.split(logits, list(itertools.accumulate(self.parts[:-1])))
        is_one_part = getattr(logits, "ndim", 2) < 2
        return MultiCategorical((logits,) if is_one_part else tuple(logits))


def as_policy(policy: Any, observation_shape: PyTree, parts: tuple[int, ...], masks: bool) -> Model:
    """From a Flax module or a `Model`. One that has been through here is left as it is."""
    if isinstance(policy, Policy):
        return policy
    model = policy if is_model(policy) else NetworkPolicy(policy, observation_shape, parts)
    return Policy(model, parts, masks)
