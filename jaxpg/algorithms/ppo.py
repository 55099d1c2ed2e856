"""Proximal policy optimisation: several passes of clipped minibatch steps per rollout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxpg import gradient, objectives, policies
from jaxpg.algorithms.actor_critic import collect
from jaxpg.algorithms.agent import Agent
from jaxpg.algorithms.assemble import assemble, takes
from jaxpg.algorithms.interface import Algorithm, Metrics, State
from jaxpg.compute import streams, tiles
from jaxpg.kernels.backend import choose_backend
from jaxpg.options import PPOOptions


def _deal(agent: Agent, options: PPOOptions, key: Array) -> Int[Array, "epoch minibatch sample"]:
    """Every epoch's minibatches, as flat indices into this device's (time, env) batch.

    Each environment's steps are shuffled and dealt out like cards. No sample then has to
    cross devices, and the minibatches are the same on any number of them.
    """
    steps, envs, epochs = options.rollout_steps, agent.local_envs, options.epochs
    draws = jax.random.bits(key, (epochs + 1, steps + 1), jnp.uint32)
    orders, seeds = draws[1:, 1:].argsort(), streams.seeds(draws[0, :2], agent.first_env(), envs)
    cuts = jax.vmap(lambda seed: jax.random.bits(streams.key(seed, 0), (epochs,), jnp.uint32))(
        seeds
    )

    def deal(order: Array, cuts: Array) -> Array:
        times = order[((cuts % steps).astype(jnp.int32)[:, None] + jnp.arange(steps)) % steps]
        return (times * envs + jnp.arange(envs)[:, None]).reshape(-1, options.minibatches).T

    return jax.vmap(deal, (0, 1))(orders, cuts)


@takes(PPOOptions)
def ppo(options: PPOOptions) -> Algorithm:
    """PPO with the clipped objective. Each update takes `epochs * minibatches` gradient steps."""
    steps_per_update = options.epochs * options.minibatches
    agent = Agent(options, has_critic=True, runs_on=True, steps_per_update=steps_per_update)
    backend, _ = choose_backend(options.backend, lambda: "the kernels serve reinforce, not ppo")
    size, left_over = divmod(agent.local_envs * options.rollout_steps, options.minibatches)
    if left_over:
        raise ValueError(
            f"minibatches={options.minibatches} does not divide the batch of {agent.local_envs} "
            f"environments per device times rollout_steps={options.rollout_steps}"
        )

    def update(before: State, key: Array) -> tuple[State, Metrics]:
        rollout_key, deal_key = jax.random.split(key)
        state, batch = collect(agent, options, before, rollout_key)
        played = batch.trajectory
        policy, critic = agent.seeing(agent.policy, state), agent.seeing(agent.critic, state)
        log_probs = jax.vmap(jax.vmap(lambda d, a: d.log_prob(a)))(
            played.distribution, played.action
        )
        columns = played.observation, batch.targets, played.action, batch.advantages, log_probs
        samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), columns)

        def objective(params: PyTree, sample: Any) -> Array:
            observation, action, advantage, log_prob = sample
            distribution = policies.distribution(policy, params, observation)
            return objectives.clipped_objective(
                distribution, action, advantage, log_prob, options.clip, agent.entropy_coef(before)
            )

        def minibatch_step(state: State, index: Array) -> tuple[State, tuple[Array, Array]]:
            seen, targets, *rest = tiles.take(samples, index)
            total = gradient.summed_gradient(objective, state.params, (seen, *rest))
            state, norm = agent.learn_policy(state, total, size)
            total = gradient.critic_gradient(critic, state.critic_params, seen, targets)
            state, critic_norm = agent.learn_critic(state, total, size)
            return state, (norm, critic_norm)

        minibatches = _deal(agent, options, deal_key).reshape(-1, 1, size)
        state, norms = lax.scan(minibatch_step, state, minibatches)
        return agent.conclude(before, state, played, batch.totals, *map(jnp.mean, norms))

    return assemble("ppo", agent, update, options.rollout_steps, backend)
