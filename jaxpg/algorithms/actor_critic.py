"""What A2C and PPO share: a fixed-length rollout, with its advantages and value targets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg import policies, returns, rollout
from jaxpg.algorithms.agent import Agent, Totals
from jaxpg.algorithms.interface import Actors, State
from jaxpg.compute import batching
from jaxpg.options import A2COptions
from jaxpg.returns import Mask, Steps
from jaxpg.rollout import Trajectory


class Batch(NamedTuple):
    trajectory: Trajectory
    advantages: Steps
    targets: Steps
    totals: Totals


def _count_episodes(
    actors: Actors, reward: Steps, ends: Mask
) -> tuple[Actors, tuple[Array, Array, Array]]:
    """Total the episodes that ended, parts from earlier updates included, and carry the rest."""
    time = jnp.arange(1.0, len(reward) + 1)[:, None]
    last_end = jnp.where(ends, time, 0).max(0)

    def split(carried: Array, amounts: Any) -> tuple[Array, Array]:
        complete = jnp.where(time <= last_end, amounts, 0).sum()
        running = jnp.where(time > last_end, amounts, 0).sum(0)
        complete += jnp.where(last_end > 0, carried, 0).sum()
        return complete, running + jnp.where(last_end > 0, 0, carried)

    total_reward, episode_return = split(actors.episode_return, reward)
    total_steps, episode_length = split(actors.episode_length, jnp.ones_like(reward))
    actors = actors.replace(episode_return=episode_return, episode_length=episode_length)
    return actors, (ends.sum(dtype=jnp.int32), total_reward, total_steps)


def _next_values(agent: Agent, state: State, trajectory: Trajectory, values: Steps) -> Steps:
    """The value of what each step led to.

    That is the next step's value, except at the last step and at a time limit. Those are few,
    so each pass of the loop looks up one per environment.
    """
    critic, envs = agent.seeing(agent.critic, state), jnp.arange(values.shape[1])
    assert trajectory.truncated is not None

    def look_up(carry: tuple[Steps, Mask]) -> tuple[Steps, Mask]:
        found, pending = carry
        time = pending.argmax(0)
        seen = jax.tree.map(lambda x: x[time, envs], trajectory.next_observation)
        value = jax.vmap(lambda one: policies.value(critic, state.critic_params, one))(seen)
        now = pending & (jnp.arange(len(values))[:, None] == time)
        return jnp.where(now, value.astype(found.dtype), found), pending & ~now

    carry = jnp.roll(values, -1, axis=0), trajectory.truncated.at[-1].set(True)
    return lax.while_loop(lambda c: batching.in_any_member(c[1].any()), look_up, carry)[0]


def collect(agent: Agent, options: A2COptions, state: State, key: Array) -> tuple[State, Batch]:
    assert state.actors is not None
    positions, trajectory = rollout.segment(
        agent.task,
        agent.seeing(agent.policy, state),
        state.params,
        key,
        state.actors.positions,
        options.rollout_steps,
        first_env=agent.first_env(),
    )
    terminated, truncated, mask = trajectory.terminated, trajectory.truncated, trajectory.mask
    assert terminated is not None
    assert truncated is not None
    ends = terminated | truncated
    actors, ended = _count_episodes(state.actors, trajectory.reward, ends)
    state = state.replace(actors=actors.replace(positions=positions))
    state, reward = agent.scaled_rewards(state, trajectory, ends)

    frozen = lax.stop_gradient(state)
    values = agent.values(frozen, trajectory.observation, mask)
    next_values = _next_values(agent, frozen, trajectory, values)
    advantages = returns.advantages(
        reward, values, next_values, terminated, truncated, options.gamma, options.gae_lambda
    )
    targets = advantages + values
    if options.normalize_advantages:
        least = agent.least_advantage_deviation(state)
        advantages = returns.standardize(
            advantages, mask, least_deviation=least, axis_name=agent.axis_name
        )
    entropy = jax.vmap(jax.vmap(lambda played: played.entropy()))(trajectory.distribution).sum()
    totals = Totals(*ended, jnp.int32(mask.size), entropy)
    return state, Batch(trajectory, advantages, targets, totals)
