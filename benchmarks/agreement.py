"""Measures how far the fused kernels are from the reference, and from float64 autodiff."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxpg
from jaxpg import gradient, returns, rollout
from jaxpg.bench.agreement import errors, relative_error
from jaxpg.presets import Preset

CLASSIC_CONTROL = (
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)


def update_error(env: Any, algo: str = "reinforce", **options: Any) -> float:
    return errors(Preset("", algo), ["fused"], env=env, **options)["fused"]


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
