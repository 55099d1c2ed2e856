"""REINFORCE: whole episodes, with each log-probability weighted by the return that followed."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg import gradient, returns
from jaxpg.algorithms.agent import Agent, Totals
from jaxpg.algorithms.assemble import assemble, takes
from jaxpg.algorithms.interface import Algorithm, Metrics, State
from jaxpg.kernels.backend import choose_backend
from jaxpg.options import ReinforceOptions


@takes(ReinforceOptions)
def reinforce(options: ReinforceOptions) -> Algorithm:
    """Monte Carlo policy gradient. Each update plays `num_envs` whole episodes."""
    agent = Agent(options, has_critic=options.baseline == "value", runs_on=False)
    horizon, num_envs = agent.task.horizon(options.horizon), agent.local_envs
    backend, stages = choose_backend(options.backend, agent.kernel_obstacle)

    def update(before: State, key: Array) -> tuple[State, Metrics]:
        policy, params = agent.seeing(agent.policy, before), before.params
        trajectory = stages.episodes(
            agent.task, policy, params, key, num_envs, horizon=horizon, first_env=agent.first_env()
        )
        observations, mask = trajectory.observation, trajectory.mask
        state, reward = agent.scaled_rewards(before, trajectory, ended=~mask)
        to_go = stages.discounted_sums(reward, options.gamma)  # the padding holds zeros

        values, critic_norm = None, jnp.zeros(())
        if agent.critic is not None:
            values = agent.values(state, observations, mask)
            critic = agent.seeing(agent.critic, state)
            total = gradient.critic_gradient(critic, state.critic_params, observations, to_go, mask)
            state, critic_norm = agent.learn_critic(state, total, num_envs)

        weights = returns.weights(
            to_go,
            mask,
            returns=options.returns,
            baseline=options.baseline,
            normalize=options.normalize,
            values=values,
            axis_name=agent.axis_name,
        )
        direction, entropy = stages.gradient_and_entropy(
            policy, params, trajectory, weights, entropy_coef=agent.entropy_coef(before)
        )
        state, norm = agent.learn_policy(state, direction)
        # Floats add up faster, and count an episode's steps exactly.
        steps = mask.sum(0, float).astype(jnp.int32).sum(dtype=jnp.int32)
        totals = Totals(jnp.int32(num_envs), trajectory.reward.sum(), steps, steps, entropy)
        return agent.conclude(before, state, trajectory, totals, norm, critic_norm)

    return assemble("reinforce", agent, update, horizon, backend)
