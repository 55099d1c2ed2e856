"""The gradients of policy and critic, their optimiser steps, and the guard that undoes them.

Every gradient here is a sum over one device's steps. `count` is the number of episodes or steps
on all devices together, so each step follows a mean over the whole batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg import gradient, objectives, recurrence
from jaxpg.algorithms import exploration, normalizers
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.backends import ModelObjective
from jaxpg.collectives import global_sum
from jaxpg.models import Prediction
from jaxpg.recurrence import History
from jaxpg.returns import Mask, Steps
from jaxpg.sizes import as_vector


class Experience(NamedTuple):
    """What one step of learning is given. All but the histories are (time, env) arrays."""

    observation: PyTree
    terms: tuple[PyTree, ...]  # what the policy's objective takes, after its prediction
    targets: Steps  # for the values
    mask: Mask | None = None
    history: History = History()
    critic_history: History = History()


class Progress(NamedTuple):
    """What it reports."""

    grad_norm: Array
    critic_grad_norm: Array
    extras: PyTree  # the sums of the objective's


def _ascend(
    parts: Parts, optimizer: Any, total: PyTree, count: int, params: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree, Array]:
    of_loss = jax.tree.map(lambda x: -x / count, global_sum(total, parts.sharding.axis_name))
    updates, opt_state = optimizer.update(of_loss, opt_state, params)
    norm = jnp.linalg.norm(as_vector(lax.stop_gradient(of_loss)))
    return optax.apply_updates(params, updates), opt_state, norm


def _with_value_loss(of_step: Callable[..., Any], value_coef: Any) -> Callable[..., Any]:
    def joint(prediction: Prediction, target: Array, *terms: Array) -> tuple[Array, PyTree]:
        gain, extras = of_step(prediction, *terms)
        return gain + value_coef * objectives.value_objective(prediction.value, target), extras

    return joint


def _update_critic(
    parts: Parts, state: State, batch: Experience, count: int
) -> tuple[State, Array]:
    if parts.critic is None:
        return state, jnp.zeros(())
    total = gradient.critic_gradient(
        normalizers.with_normalized_observations(parts.critic.model, state.observation_stats),
        state.critic_params,
        batch.observation,
        batch.targets,
        batch.mask,
        **batch.critic_history._asdict(),
        backend=parts.backend,
    )
    params, opt_state, norm = _ascend(
        parts, parts.critic.optimizer, total, count, state.critic_params, state.critic_opt_state
    )
    return state.replace(critic_params=params, critic_opt_state=opt_state), norm


def improve(
    parts: Parts, state: State, objective: ModelObjective, batch: Experience, count: int
) -> tuple[State, Progress]:
    """One step of the policy up its objective, and of the values toward their targets."""
    samples = batch.observation, *batch.terms
    if parts.has_value_head:
        of_step = _with_value_loss(objective.of_prediction, parts.options.value_coef)
        objective = objective._replace(of_prediction=of_step)
        samples = batch.observation, batch.targets, *batch.terms
    total, extras = recurrence.summed_gradient(
        objective, state.params, samples, batch.mask, batch.history, parts.backend
    )
    params, opt_state, norm = _ascend(
        parts, parts.policy.optimizer, total, count, state.params, state.opt_state
    )
    state = state.replace(
        params=exploration.with_least_std(parts.options, params), opt_state=opt_state
    )
    state, critic_norm = _update_critic(parts, state, batch, count)
    return state, Progress(norm, critic_norm, extras)


def commit_if_finite(before: State, after: State, finite: Array) -> State:
    """`after`, or else `before` with the episodes in progress of `after`."""
    learned = (state.replace(actors=None) for state in (after, before))
    kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), *learned)
    return kept.replace(actors=after.actors)
