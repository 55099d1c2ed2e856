"""Advantage actor-critic: one gradient step per fixed-length rollout."""

from jaxtyping import Array

from jaxpg import gradient
from jaxpg.algorithms.actor_critic import collect
from jaxpg.algorithms.agent import Agent
from jaxpg.algorithms.assemble import assemble, takes
from jaxpg.algorithms.interface import Algorithm, Metrics, State
from jaxpg.kernels.backend import choose_backend
from jaxpg.options import A2COptions


@takes(A2COptions)
def a2c(options: A2COptions) -> Algorithm:
    """Advantage actor-critic. Each update plays `rollout_steps` steps in every environment."""
    agent = Agent(options, has_critic=True, runs_on=True)
    backend, _ = choose_backend(options.backend, lambda: "the kernels serve reinforce, not a2c")
    steps = options.rollout_steps

    def update(before: State, key: Array) -> tuple[State, Metrics]:
        state, (trajectory, advantages, targets, totals) = collect(agent, options, before, key)
        direction = gradient.policy_gradient(
            agent.seeing(agent.policy, state),
            state.params,
            trajectory,
            advantages,
            entropy_coef=agent.entropy_coef(before),
            on_policy=True,
        )
        critic_direction = gradient.critic_gradient(
            agent.seeing(agent.critic, state), state.critic_params, trajectory.observation, targets
        )
        state, norm = agent.learn_policy(state, direction, steps)
        state, critic_norm = agent.learn_critic(state, critic_direction, targets.size)
        return agent.conclude(before, state, trajectory, totals, norm, critic_norm)

    return assemble("a2c", agent, update, steps, backend)
