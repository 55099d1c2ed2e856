"""What A2C and PPO share: a fixed-length rollout, with its advantages and value targets."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg import returns, rollout
from jaxpg.algorithms import critics, exploration, normalizers
from jaxpg.algorithms.metrics import Totals, count_episodes
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.models import Model
from jaxpg.options import A2COptions
from jaxpg.returns import Steps
from jaxpg.rollout import Trajectory


class Batch(NamedTuple):
    played: Trajectory
    advantages: Steps
    targets: Steps
    totals: Totals


def _values_before_and_after(parts: Parts, state: State, played: Trajectory) -> tuple[Steps, Steps]:
    """A step leads to the next step's value, except at the last one and at a time limit."""
    assert played.truncated is not None
    values = critics.values(parts, state, played.observation, played.mask)
    cut = played.truncated.at[-1].set(True)
    at_cuts = critics.values(parts, state, played.next_observation, cut, sparse=True)
    return values, jnp.where(cut, at_cuts, jnp.roll(values, -1, axis=0))


def collect(
    parts: Parts[A2COptions], policy: Model, state: State, key: Array
) -> tuple[State, Batch]:
    options, backend, axis_name = parts.options, parts.backend, parts.sharding.axis_name
    assert state.actors is not None
    positions, played = rollout.segment(
        parts.task,
        policy,
        state.params,
        key,
        state.actors.positions,
        options.rollout_steps,
        first_env=parts.sharding.first_env(),
        backend=backend,
    )
    terminated, truncated = played.terminated, played.truncated
    assert terminated is not None
    assert truncated is not None
    ended = terminated | truncated
    actors, episodes = count_episodes(state.actors, played.reward, ended)
    state = state.replace(actors=actors.replace(positions=positions))
    state, reward = normalizers.scale_rewards(
        state, played, ended, options.gamma, axis_name, backend
    )

    values, next_values = _values_before_and_after(parts, lax.stop_gradient(state), played)
    discounts = options.gamma, options.gae_lambda
    advantages = returns.advantages(
        reward, values, next_values, terminated, truncated, *discounts, backend=backend
    )
    targets = advantages + values
    if options.normalize_advantages:
        least = exploration.least_advantage_deviation(options, state.updates)
        advantages = returns.standardize(
            advantages, played.mask, least_deviation=least, axis_name=axis_name
        )
    entropy = backend.map_steps(lambda choices: choices.entropy(), played.distribution).sum()
    totals = Totals(*episodes, jnp.int32(reward.size), entropy)
    return state, Batch(played, advantages, targets, totals)
