"""What A2C and PPO share: a fixed-length rollout, with its advantages and value targets."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg import returns, rollout
from jaxpg.algorithms import critics, exploration, normalizers
from jaxpg.algorithms.learning import Experience
from jaxpg.algorithms.metrics import Totals, count_episodes
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.algorithms.value_fit import ValueFit
from jaxpg.models import Model
from jaxpg.options import A2COptions
from jaxpg.recurrence import History
from jaxpg.rollout import Trajectory


class Batch(NamedTuple):
    played: Trajectory
    experience: Experience  # whose terms are the actions and their advantages
    totals: Totals
    diagnostics: dict[str, Array]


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
    ended = played.ended
    history = History(state.actors.positions.memory, ended)
    critic_history = History(state.actors.critic_memory, ended)
    actors, episodes = count_episodes(state.actors, played.reward, ended)
    values, next_values, memory = critics.values_before_and_after(
        parts, lax.stop_gradient(state), played, critic_history if parts.critic else history
    )
    actors = actors.replace(positions=positions, critic_memory=memory if parts.critic else None)
    state = state.replace(actors=actors)
    state, reward = normalizers.scale_rewards(
        state, played, ended, options.gamma, axis_name, backend
    )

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
    terms = played.action, advantages
    experience = Experience(played.observation, terms, targets, None, history, critic_history)
    fit = ValueFit.of(values, targets, axis_name)
    diagnostics = fit.diagnostics([x.sum() for x in fit.terms(values, targets)], axis_name)
    return state, Batch(played, experience, totals, diagnostics)
