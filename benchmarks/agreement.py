"""Measures how far the fused kernels are from the reference, and from float64 autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxpg
from jaxpg import gradient, returns, rollout

CLASSIC_CONTROL = (
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)


def relative_error(found: Any, wanted: Any) -> float:
    found, wanted = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (found, wanted)
    )
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def one_update(backend: str, env: Any, key: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
    """One update's gradient and metrics, from weights that make the policy far from uniform."""
    options = {"weight_init": "uniform", "baseline": "none", "entropy_coef": 0.01} | options
    algo = jaxpg.reinforce(env, backend=backend, optimizer=optax.sgd(1.0), **options)
    before = algo.init(key)
    after, metrics = algo.step(before)
    return ravel_pytree(after.params)[0] - ravel_pytree(before.params)[0], metrics


def update_error(env: Any, **options: Any) -> float:
    """The larger relative difference between the backends: in the gradient or in the metrics."""
    both = (one_update(name, env, jax.random.key(0), **options) for name in ("fused", "reference"))
    return max(relative_error(*pair) for pair in zip(*both, strict=True))


def float64_error(algo: jaxpg.Algorithm, params: Any) -> float:
    """The fused gradient against plain autodiff in float64, on the same episodes and weights."""
    policy, key, num_envs = algo.policy, jax.random.key(0), algo.options.num_envs

    @jax.jit
    def fused(params: Any) -> Any:
        played = rollout.episodes(algo.env, policy, params, key, num_envs, backend="fused")
        to_go = returns.to_go(played.reward, played.mask, 0.99, backend="fused")
        weights = returns.weights(to_go, played.mask)
        ascent = gradient.policy_gradient(
            policy, params, played, weights, on_policy=True, backend="fused"
        )
        return played, weights, ascent

    played, weights, found = fused(params)

    def objective(params: Any) -> jax.Array:
        logits = jax.vmap(jax.vmap(lambda x: policy.apply(params, x)))(played.observation)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), played.action[..., None], -1)
        return (weights * chosen[..., 0]).sum(0).mean()

    with jax.enable_x64():
        precise = jax.tree.map(lambda x: x.astype(jnp.float64), params)
        return relative_error(found, jax.jit(jax.grad(objective))(precise))
