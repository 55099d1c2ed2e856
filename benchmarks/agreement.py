"""Measures how far the fused kernels are from the XLA path, and from float64 autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxpg
from jaxpg.kernels.backend import fused_stages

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
    fused, xla = (one_update(name, env, jax.random.key(0), **options) for name in ("fused", "xla"))
    return max(relative_error(*pair) for pair in zip(fused, xla, strict=True))


def float64_error(algo: jaxpg.Algorithm, params: Any) -> float:
    """The fused gradient against plain autodiff in float64, on the same episodes and weights."""
    stages, policy = fused_stages(), algo.policy

    @jax.jit
    def fused(params: Any) -> Any:
        played = stages.episodes(algo.env, policy, params, jax.random.key(0), algo.options.num_envs)
        weights = jaxpg.returns.weights(stages.discounted_sums(played.reward, 0.99), played.mask)
        return played, weights, stages.gradient_and_entropy(policy, params, played, weights)[0]

    played, weights, found = fused(params)

    def objective(params: Any) -> jax.Array:
        logits = jax.vmap(jax.vmap(lambda x: policy.apply(params, x)))(played.observation)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), played.action[..., None], -1)
        return (weights * chosen[..., 0]).sum(0).mean()

    with jax.enable_x64():
        precise = jax.tree.map(lambda x: x.astype(jnp.float64), params)
        return relative_error(found, jax.jit(jax.grad(objective))(precise))
