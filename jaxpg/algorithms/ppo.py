"""Proximal policy optimisation: several passes of clipped minibatch steps per rollout."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxpg import objectives, streams
from jaxpg.algorithms import critics, exploration, learning, normalizers
from jaxpg.algorithms.actor_critic import collect
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.keywords import keywords_from
from jaxpg.algorithms.metrics import Metrics, summarize
from jaxpg.algorithms.parts import Parts, build_parts
from jaxpg.algorithms.sharding import Sharding
from jaxpg.algorithms.state import State
from jaxpg.backends import ModelObjective
from jaxpg.options import PPOOptions
from jaxpg.sizes import take


def minibatch_indices(
    options: PPOOptions, sharding: Sharding, key: Array
) -> Int[Array, "epoch minibatch sample"]:
    """Every epoch's minibatches, as flat indices into this device's (time, env) batch.

    Each environment's steps are shuffled and dealt out like cards. No sample then has to
    cross devices, and the minibatches are the same on any number of them.
    """
    steps, envs, epochs = options.rollout_steps, sharding.local_envs, options.epochs
    bits = jax.random.bits(key, (epochs + 1, steps + 1), jnp.uint32)
    orders, seeds = bits[1:, 1:].argsort(), streams.seeds(bits[0, :2], sharding.first_env(), envs)
    cuts = jax.vmap(lambda x: jax.random.bits(streams.key(x, 0), (epochs,), jnp.uint32))(seeds)

    def deal(order: Array, cuts: Array) -> Array:
        times = order[((cuts % steps).astype(jnp.int32)[:, None] + jnp.arange(steps)) % steps]
        return (times * envs + jnp.arange(envs)[:, None]).reshape(-1, options.minibatches).T

    return jax.vmap(deal, (0, 1))(orders, cuts)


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


def _update(parts: Parts[PPOOptions], state: State, key: Array) -> tuple[State, Metrics]:
    options, backend, axis_name = parts.options, parts.backend, parts.sharding.axis_name
    rollout_key, shuffle_key = jax.random.split(key)
    policy = normalizers.with_normalized_observations(parts.policy.model, state.observation_stats)
    state, (played, advantages, targets, totals) = collect(parts, policy, state, rollout_key)

    log_probs = backend.map_steps(
        lambda x: x[0].log_prob(x[1]), (played.distribution, played.action)
    )
    columns = played.observation, targets, played.action, advantages, log_probs
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), columns)
    bonus = exploration.entropy_coef(options, state.updates)
    objective = ModelObjective(policy, partial(_objective_and_diagnostics, options.clip, bonus))
    count = options.num_envs * options.rollout_steps // options.minibatches

    def minibatch_step(state: State, index: Array) -> tuple[State, PyTree]:
        seen, targets, *others = take(samples, index[None])
        total, diagnostics = backend.summed_gradient(objective, state.params, (seen, *others), None)
        state, norm = learning.update_policy(parts, state, total, count)
        state, critic_norm = critics.fit(parts, state, seen, targets, None, count)
        return state, (norm, critic_norm, diagnostics)

    minibatches = lax.collapse(minibatch_indices(options, parts.sharding, shuffle_key), 0, 2)
    state, outputs = backend.scan(minibatch_step, state, minibatches, len(minibatches))
    norms, critic_norms, diagnostics = outputs
    state = normalizers.add_observations(state, played, axis_name)
    per_epoch = jax.tree.map(lambda x: x.sum() / options.epochs, diagnostics)
    return state, summarize(totals, norms.mean(), critic_norms.mean(), axis_name, per_epoch)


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
        has_critic=True,
        episodes_span_updates=True,
        on_policy=False,
        steps_per_update=options.epochs * options.minibatches,
    )
    if (envs := parts.sharding.local_envs) * options.rollout_steps % options.minibatches:
        raise ValueError(
            f"minibatches={options.minibatches} does not divide the batch of {envs} "
            f"environments per device times rollout_steps={options.rollout_steps}"
        )
    return Algorithm("ppo", parts, update, options.rollout_steps)
