"""Stage three: weighted log-probabilities become a gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxpg import policies, shallow
from jaxpg.compute import hardware, tiles
from jaxpg.distributions import Distribution
from jaxpg.policies import Network
from jaxpg.rollout import Trajectory
from jaxpg.shallow import Shallow


def objective(
    distribution: Distribution, action: Array, weight: ArrayLike, entropy_coef: ArrayLike = 0.0
) -> Array:
    """The function whose gradient is the score-function estimate, plus an entropy bonus."""
    return _with_bonus(weight * distribution.log_prob(action), distribution, entropy_coef)


def _with_bonus(value: Array, distribution: Distribution, entropy_coef: ArrayLike) -> Array:
    if isinstance(entropy_coef, int | float) and entropy_coef == 0:
        return value
    return value + entropy_coef * distribution.entropy()


def clipped_objective(
    distribution: Distribution,
    action: Array,
    weight: Array,
    old_log_prob: Array,
    clip: ArrayLike,
    entropy_coef: ArrayLike = 0.0,
) -> Array:
    """PPO's objective: no gain from moving an action's probability further than `clip`."""
    ratio = jnp.exp(distribution.log_prob(action) - old_log_prob)
    value = jnp.minimum(ratio * weight, jnp.clip(ratio, 1 - clip, 1 + clip) * weight)
    return _with_bonus(value, distribution, entropy_coef)


def summed_gradient(
    function: Callable[[PyTree, PyTree], Array],
    params: PyTree,
    samples: PyTree,
    mask: Bool[Array, "time env"] | None = None,
) -> PyTree:
    """The gradient of the sum of `function(params, sample)` over the steps inside `mask`.

    `samples` is a pytree of (time, env, ...) arrays, and `function` sees one step of one
    environment. Memory does not grow with the batch, and padding is never read.
    """

    def of_tile(picked: PyTree, valid: Array) -> PyTree:
        def total(params: PyTree) -> Array:
            return jnp.where(valid, jax.vmap(function, (None, 0))(params, picked), 0).sum()

        return jax.grad(total)(params)

    return tiles.sum_steps(of_tile, params, samples, mask, hardware.tuning().tile)


def _shallow_gradient(
    policy: Network,
    network: Shallow,
    samples: tuple[Any, ...],
    valid: Array,
    entropy_coef: ArrayLike,
    gated_moments: Callable[..., shallow.Moments],
) -> Shallow:
    """The closed form, for samples with the leading axes of `valid`."""

    def cotangents(observation: PyTree, action: Array, weight: Array, played: Distribution) -> Any:
        def of_outputs(outputs: Array, log_std: Array | None) -> Array:
            distribution = network.replace(log_std=log_std).distribution(outputs)
            return objective(distribution, action, weight, entropy_coef)

        features = shallow.features(policy)(observation)
        outputs = network.recall(features, played)
        return features, jax.grad(of_outputs, (0, 1))(outputs, network.log_std)

    each: Callable[..., Any] = cotangents
    for _ in valid.shape:
        each = jax.vmap(each)
    features, parts = each(*samples)
    parts = jax.tree.map(lambda x: jnp.where(valid[..., None], x, 0), parts)
    bias, log_std = jax.tree.map(lambda x: x.sum(tuple(range(valid.ndim))), parts)
    return network.gradient(gated_moments(network.inner, features, parts[0]), bias, log_std)


def policy_gradient(
    policy: Network,
    params: PyTree,
    trajectory: Trajectory,
    weights: Float[Array, "time env"],
    *,
    entropy_coef: ArrayLike = 0.0,
    on_policy: bool = False,
    moments_kernel: Callable[..., shallow.Moments] | None = None,
) -> PyTree:
    """The direction of ascent: the mean over environments of the sum over steps of `objective`.

    `on_policy=True` promises that `params` played `trajectory`, so that its recorded
    distributions may be reused. The built-in MLP with one hidden layer then has a closed form,
    whose one heavy sum a `moments_kernel` can take over.
    """
    mask = trajectory.mask
    if weights.shape != mask.shape:
        raise ValueError(f"weights have shape {weights.shape}, but the mask has {mask.shape}")
    samples = trajectory.observation, trajectory.action, weights

    if not on_policy or trajectory.distribution is None or shallow.obstacle(policy, params):

        def of_step(params: PyTree, sample: tuple[Any, ...]) -> Array:
            observation, action, weight = sample
            distribution = policies.distribution(policy, params, observation)
            return objective(distribution, action, weight, entropy_coef)

        total = summed_gradient(of_step, params, samples, mask)
    else:
        network, unpack = jax.vjp(Shallow.pack, params)
        played = (*samples, trajectory.distribution)

        def of_tile(picked: Any, valid: Array, moments: Any = shallow.gated_moments) -> Shallow:
            packed = _shallow_gradient(policy, network, picked, valid, entropy_coef, moments)
            return jax.tree.map(lambda x, like: x.astype(like.dtype), packed, network)

        if moments_kernel:
            packed = of_tile(played, mask, lambda *args: moments_kernel(*args, mask))
        else:
            tile = hardware.tuning().shallow_tile
            packed = tiles.sum_steps(of_tile, network, played, mask, tile)
        (total,) = unpack(packed)
    return jax.tree.map(lambda x: x / mask.shape[1], total)


def critic_gradient(
    critic: Network,
    params: PyTree,
    observations: PyTree,
    targets: Float[Array, "time env"],
    mask: Bool[Array, "time env"] | None = None,
) -> PyTree:
    """The direction of ascent of minus half the squared error, summed over steps."""

    def of_step(params: PyTree, sample: tuple[PyTree, Array]) -> Array:
        observation, target = sample
        return -0.5 * (policies.value(critic, params, observation) - target) ** 2

    return summed_gradient(of_step, params, (observations, targets), mask)
