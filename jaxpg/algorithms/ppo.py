"""Proximal policy optimisation: several passes of clipped minibatch steps per rollout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpg import objectives
from jaxpg.algorithms import exploration, learning, minibatches, normalizers, optimizers
from jaxpg.algorithms.actor_critic import collect
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.keywords import keywords_from
from jaxpg.algorithms.learning import Progress
from jaxpg.algorithms.metrics import Metrics, summarize
from jaxpg.algorithms.parts import Parts, build_parts
from jaxpg.algorithms.state import State
from jaxpg.backends import ModelObjective
from jaxpg.collectives import global_sum
from jaxpg.options import PPOOptions, value_at


def _objective_and_diagnostics(
    clip: ArrayLike, bonus: ArrayLike, prediction: Any, action: Array, weight: Array, old: Array
) -> tuple[Array, dict[str, Array]]:
    choices = prediction.distribution
    log_ratio = choices.log_prob(action) - old
    change = jnp.exp(log_ratio) - 1
    diagnostics = {"approx_kl": change - log_ratio, "clip_fraction": 1.0 * (abs(change) > clip)}
    return objectives.clipped_objective(choices, action, weight, old, clip, bonus), diagnostics


def update(parts: Parts[PPOOptions], state: State, key: Array) -> tuple[State, Metrics]:
    # An accelerator's default rounds products so coarsely that the first ratio would not be 1.
    with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
        return _update(parts, state, key)


def _until_target_kl(
    parts: Parts[PPOOptions], step: Callable[..., Any], state: State, indices: Array, count: int
) -> tuple[State, Progress, Array]:
    """A scan of `step` that stops once the KL has passed the target, and the steps that it took."""
    start = state.replace(actors=None), jnp.array(True)
    step = jax.jit(step, inline=True)  # so that it is traced once
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, start[0], indices[0])[1])

    def unless_stopped(carry: tuple[State, Array], index: Array) -> Any:
        state, goes_on = carry
        state, progress = lax.cond(goes_on, step, lambda state, _: (state, nothing), state, index)
        kl = global_sum(progress.extras["approx_kl"], parts.sharding.axis_name) / count
        return (state, goes_on & (kl <= parts.options.target_kl)), (progress, goes_on)

    (learned, _), (progress, taken) = parts.backend.scan(
        unless_stopped, start, indices, len(indices)
    )
    if parts.options.optimizer is None:
        learned = optimizers.with_schedules_at(learned, (state.updates + 1) * len(indices))
    return learned.replace(actors=state.actors), progress, taken.sum()


def _update(parts: Parts[PPOOptions], state: State, key: Array) -> tuple[State, Metrics]:
    options, backend, axis_name = parts.options, parts.backend, parts.sharding.axis_name
    rollout_key, shuffle_key = jax.random.split(key)
    policy = normalizers.with_normalized_observations(parts.policy.model, state.observation_stats)
    state, (played, experience, totals, diagnostics) = collect(parts, policy, state, rollout_key)

    log_probs = backend.map_steps(
        lambda x: x[0].log_prob(x[1]), (played.distribution, played.action)
    )
    experience = experience._replace(terms=(*experience.terms, log_probs))
    indices, minibatch = minibatches.deal(parts, experience, shuffle_key)
    clip = value_at(options.clip, state.updates)
    bonus = exploration.entropy_coef(options, state.updates)
    objective = ModelObjective(policy, partial(_objective_and_diagnostics, clip, bonus))
    count = options.num_envs * options.rollout_steps // options.minibatches

    def step(state: State, index: Array) -> tuple[State, Progress]:
        return learning.improve(parts, state, objective, minibatch(index), count)

    taken: Any = len(indices)
    if options.target_kl is None:
        state, progress = backend.scan(step, state, indices, taken)
    else:
        state, progress, taken = _until_target_kl(parts, step, state, indices, count)
    state = normalizers.add_observations(state, played, axis_name)
    norm, critic_norm, sums = jax.tree.map(lambda x: x.sum() / taken, progress)
    diagnostics |= {name: total / count for name, total in global_sum(sums, axis_name).items()}
    return state, summarize(totals, norm, critic_norm, axis_name, diagnostics)


@keywords_from(PPOOptions)
def ppo(options: PPOOptions) -> Algorithm:
    """Proximal policy optimisation. Each update takes `epochs * minibatches` gradient steps.

    It plays as `a2c` does, and then maximises the mean of `min(r * A, clip(r, 1 - c, 1 + c) * A)`,
    where `r` is an action's probability over what it was when played, and `c` is `clip`. Its
    metrics add `approx_kl` and `clip_fraction`.

    Example:
        >>> algo = jaxpg.ppo("Pendulum-v1", num_envs=16, normalize_observations=True)
        >>> state, metrics = algo.train(algo.init(jax.random.key(0)), 3)
        >>> metrics.approx_kl.shape
        (3,)
    """
    parts = build_parts(
        options,
        needs_values=True,
        episodes_span_updates=True,
        on_policy=False,
        steps_per_update=options.epochs * options.minibatches,
    )
    minibatches.check_sizes(parts)
    return Algorithm("ppo", parts, update, options.rollout_steps)
