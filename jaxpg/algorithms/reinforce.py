"""REINFORCE: whole episodes, with each log-probability weighted by the return that followed."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg import gradient, returns, rollout
from jaxpg.algorithms import critics, exploration, learning, normalizers
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.keywords import keywords_from
from jaxpg.algorithms.learning import Experience
from jaxpg.algorithms.metrics import Metrics, Totals, summarize
from jaxpg.algorithms.parts import Parts, build_parts
from jaxpg.algorithms.state import State
from jaxpg.algorithms.value_fit import ValueFit
from jaxpg.backends import ModelObjective
from jaxpg.options import ReinforceOptions


def update(parts: Parts[ReinforceOptions], state: State, key: Array) -> tuple[State, Metrics]:
    options, backend, axis_name = parts.options, parts.backend, parts.sharding.axis_name
    policy = normalizers.with_normalized_observations(parts.policy.model, state.observation_stats)
    played = rollout.episodes(
        parts.task,
        policy,
        state.params,
        key,
        parts.sharding.local_envs,
        horizon=options.horizon,
        first_env=parts.sharding.first_env(),
        backend=backend,
    )
    mask = played.mask
    state, reward = normalizers.scale_rewards(
        state, played, ~mask, options.gamma, axis_name, backend
    )
    to_go = returns.discounted_sums(reward, options.gamma, backend=backend)  # padding holds zeros

    values = critics.values(parts, state, played) if options.baseline == "value" else None
    weights = returns.weights(
        to_go,
        mask,
        returns=options.returns,
        baseline=options.baseline,
        normalize=options.normalize,
        values=values,
        axis_name=axis_name,
    )
    bonus = exploration.entropy_coef(options, state.updates)
    fit = None if values is None else ValueFit.of(values, to_go, axis_name)

    # The diagnostics are summed along with the gradient, which skips the padding.
    def of_step(prediction: Any, action: Array, weight: Array, value_and_target: Any) -> Any:
        gain, entropy = gradient.objective_and_entropy(bonus, prediction, action, weight)
        return gain, (entropy, fit and fit.terms(*value_and_target))

    objective = ModelObjective(policy, of_step, played.distribution)
    terms = played.action, weights, fit and (values, to_go)
    batch = Experience(played.observation, terms, to_go, mask)
    state, progress = learning.improve(parts, state, objective, batch, options.num_envs)
    norm, critic_norm, (entropy, fit_sums) = progress
    state = normalizers.add_observations(state, played, axis_name)

    # Floats add up faster, and count an episode's steps exactly.
    steps = mask.sum(0, float).astype(jnp.int32).sum(dtype=jnp.int32)
    totals = Totals(jnp.int32(mask.shape[1]), played.reward.sum(), steps, steps, entropy)
    diagnostics = fit.diagnostics(fit_sums, axis_name) if fit else {}
    return state, summarize(totals, norm, critic_norm, axis_name, diagnostics)


@keywords_from(ReinforceOptions)
def reinforce(options: ReinforceOptions) -> Algorithm:
    """Monte Carlo policy gradient. Each update plays `num_envs` whole episodes.

    It follows the mean over them of `sum_t (G[t] - b[t]) * grad log pi(a[t] | s[t])`, where
    `G[t]` is the discounted reward from step t on, and `b[t]` is the baseline.

    Example:
        >>> algo = jaxpg.reinforce("CartPole-v1")
        >>> state, metrics = algo.train(algo.init(jax.random.key(0)), 50)
        >>> print(metrics.episode_return[-1] > 400)
        True
    """
    needs_values = options.baseline == "value"
    parts = build_parts(options, needs_values=needs_values, episodes_span_updates=False)
    return Algorithm("reinforce", parts, update, parts.task.horizon(options.horizon))
