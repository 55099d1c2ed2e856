"""Advantage actor-critic: one gradient step per fixed-length rollout."""

from functools import partial

from jaxtyping import Array

from jaxpg import gradient
from jaxpg.algorithms import exploration, learning, normalizers
from jaxpg.algorithms.actor_critic import collect
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.keywords import keywords_from
from jaxpg.algorithms.metrics import Metrics, summarize
from jaxpg.algorithms.parts import Parts, build_parts
from jaxpg.algorithms.state import State
from jaxpg.backends import ModelObjective
from jaxpg.options import A2COptions


def update(parts: Parts[A2COptions], state: State, key: Array) -> tuple[State, Metrics]:
    options, axis_name = parts.options, parts.sharding.axis_name
    policy = normalizers.with_normalized_observations(parts.policy.model, state.observation_stats)
    state, (played, experience, totals, diagnostics) = collect(parts, policy, state, key)
    of_step = partial(
        gradient.objective_and_entropy, exploration.entropy_coef(options, state.updates)
    )
    objective = ModelObjective(policy, of_step, played.distribution)
    count = options.num_envs * options.rollout_steps
    state, (norm, critic_norm, _) = learning.improve(parts, state, objective, experience, count)
    state = normalizers.add_observations(state, played, axis_name)
    return state, summarize(totals, norm, critic_norm, axis_name, diagnostics)


@keywords_from(A2COptions)
def a2c(options: A2COptions) -> Algorithm:
    """Advantage actor-critic. Each update plays `rollout_steps` steps in every environment.

    The policy follows the mean over those steps of `A[t] * grad log pi(a[t] | s[t])`, where `A`
    is the generalised advantage estimate. The critic `V` moves toward `V + A`.

    Example:
        >>> algo = jaxpg.a2c("CartPole-v1", num_envs=16, rollout_steps=32)
        >>> state, metrics = algo.step(algo.init(jax.random.key(0)))
        >>> print(metrics.env_steps)
        512
    """
    parts = build_parts(options, needs_values=True, episodes_span_updates=True)
    return Algorithm("a2c", parts, update, options.rollout_steps)
