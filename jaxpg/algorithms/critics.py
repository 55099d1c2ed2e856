"""Asks for values: the critic's, or those of the policy's own value head."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg import recurrence
from jaxpg.algorithms import normalizers
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.models import Model, Prediction
from jaxpg.recurrence import History
from jaxpg.returns import Mask, Steps
from jaxpg.rollout import Trajectory


def _estimator(parts: Parts, state: State) -> tuple[Model, PyTree]:
    model = (parts.critic or parts.policy).model
    params = state.critic_params if parts.critic else state.params
    return normalizers.with_normalized_observations(model, state.observation_stats), params


def _of_observations(parts: Parts, state: State, seen: PyTree, mask: Mask, **sparse: bool) -> Steps:
    model, params = _estimator(parts, state)
    return parts.backend.map_steps(
        lambda x: model.predict(params, None, x).value, seen, mask, **sparse
    )


def values(parts: Parts, state: State, played: Trajectory) -> Steps:
    """At each step of whole episodes, and zero in their padding."""
    if played.value is not None:
        return played.value
    model, params = _estimator(parts, state)
    if model.initial_memory() is None:
        return _of_observations(parts, state, played.observation, played.mask)
    batch = (played.observation,), played.mask, History()
    return recurrence.replay(model, params, lambda x: x.value, *batch, parts.backend)[1]


def values_before_and_after(
    parts: Parts, state: State, played: Trajectory, history: History
) -> tuple[Steps, Steps, PyTree]:
    """Of each step of a segment, and the memory after the last.

    A step leads to the next step's value, except at the last one and at a time limit.
    """
    assert played.truncated is not None
    (model, params), cut = _estimator(parts, state), played.truncated.at[-1].set(True)

    def with_next(prediction: Prediction, next_observation: PyTree) -> Any:
        # With the memory of this episode, though it may have ended.
        return prediction.value, model.predict(params, prediction.memory, next_observation).value

    if (memory := history.memory) is None:
        before = values(parts, state, played)
        at_cuts = _of_observations(parts, state, played.next_observation, cut, sparse=True)
    else:
        batch = (played.observation, played.next_observation), None, history
        memory, (before, at_cuts) = recurrence.replay(
            model, params, with_next, *batch, parts.backend
        )
    return before, jnp.where(cut, at_cuts, jnp.roll(before, -1, axis=0)), memory
