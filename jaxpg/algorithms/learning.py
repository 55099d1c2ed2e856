"""Optimiser steps, and the guard that undoes them.

Every gradient that arrives here is a sum over one device's steps. `count` is the number of
episodes or steps on all devices together, so each step follows a mean over the whole batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.collectives import global_sum


def _ascend(
    parts: Parts, optimizer: Any, total: PyTree, count: int, params: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree, Array]:
    of_loss = jax.tree.map(lambda x: -x / count, global_sum(total, parts.sharding.axis_name))
    updates, opt_state = optimizer.update(of_loss, opt_state, params)
    norm = jnp.linalg.norm(ravel_pytree(lax.stop_gradient(of_loss))[0])
    return optax.apply_updates(params, updates), opt_state, norm


def update_policy(parts: Parts, state: State, total: PyTree, count: int) -> tuple[State, Array]:
    """One step uphill. Also gives the norm of the mean gradient."""
    params, opt_state, norm = _ascend(
        parts, parts.policy.optimizer, total, count, state.params, state.opt_state
    )
    return state.replace(params=params, opt_state=opt_state), norm


def update_critic(parts: Parts, state: State, total: PyTree, count: int) -> tuple[State, Array]:
    assert parts.critic is not None
    params, opt_state, norm = _ascend(
        parts, parts.critic.optimizer, total, count, state.critic_params, state.critic_opt_state
    )
    return state.replace(critic_params=params, critic_opt_state=opt_state), norm


def commit_if_finite(before: State, after: State, finite: Array) -> State:
    """`after`, or else `before` with the episodes in progress of `after`."""
    learned = (state.replace(actors=None) for state in (after, before))
    kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), *learned)
    return kept.replace(actors=after.actors)
