"""Stage three: weighted log-probabilities become a gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxpg import policies, shallow
from jaxpg.compute import hardware, native, tiles
from jaxpg.objectives import objective
from jaxpg.policies import Network
from jaxpg.rollout import Trajectory
from jaxpg.shallow import Shallow


def _gradient_and_sum(
    function: Callable[[PyTree, PyTree], tuple[Array, Any]],
    params: PyTree,
    samples: PyTree,
    mask: Bool[Array, "time env"] | None,
) -> tuple[PyTree, Array]:
    """Over steps: the summed gradient of `function`'s first result, and the sum of its second."""

    def of_tile(picked: PyTree, valid: Array) -> tuple[PyTree, Array]:
        def totals(params: PyTree) -> tuple[Array, ...]:
            results = jax.vmap(function, (None, 0))(params, picked)
            return tuple(jnp.where(valid, result, 0).sum() for result in results)

        return jax.grad(totals, has_aux=True)(params)

    return tiles.sum_steps(of_tile, (params, 0.0), samples, mask, hardware.tuning().tile)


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
    return _gradient_and_sum(lambda *args: (function(*args), 0.0), params, samples, mask)[0]


def _closed_form(
    policy: Network,
    network: Shallow,
    samples: tuple[Any, ...],
    valid: Array,
    entropy_coef: ArrayLike,
    gated_moments: Callable[..., shallow.Moments],
) -> tuple[Shallow, Array]:
    """The summed gradient and entropy of samples that have the leading axes of `valid`."""

    def of_sample(sample: tuple[Any, ...], valid: Array) -> Any:
        observation, action, weight, played = sample

        def of_outputs(outputs: Array, log_std: Array | None) -> tuple[Array, Array]:
            distribution = network.replace(log_std=log_std).distribution(outputs)
            return objective(distribution, action, weight, entropy_coef), distribution.entropy()

        features = shallow.features(policy)(observation)
        outputs = network.recall(features, played)
        parts = jax.grad(of_outputs, (0, 1), has_aux=True)(outputs, network.log_std)
        return features, jax.tree.map(lambda x: jnp.where(valid, x, 0), parts)

    each: Callable[..., Any] = of_sample
    for _ in valid.shape:
        each = jax.vmap(each)
    features, parts = native.in_one_call(lambda: each(samples, valid))
    (bias, log_std), entropy = jax.tree.map(lambda x: x.sum(tuple(range(valid.ndim))), parts)
    moments = gated_moments(network.inner, features, parts[0][0])
    packed = network.gradient(moments, bias, log_std)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), packed, network), entropy


def gradient_and_entropy(
    policy: Network,
    params: PyTree,
    trajectory: Trajectory,
    weights: Float[Array, "time env"],
    *,
    entropy_coef: ArrayLike = 0.0,
    on_policy: bool = False,
    moments_kernel: Callable[..., shallow.Moments] | None = None,
) -> tuple[PyTree, Float[Array, ""]]:
    """`policy_gradient`, and from the same pass the policy's entropy, summed over steps.

    A `moments_kernel` takes over the one heavy sum of the closed form.
    """
    mask = trajectory.mask
    if weights.shape != mask.shape:
        raise ValueError(f"weights have shape {weights.shape}, but the mask has {mask.shape}")
    samples = trajectory.observation, trajectory.action, weights

    if not on_policy or trajectory.distribution is None or shallow.obstacle(policy, params):

        def of_step(params: PyTree, sample: tuple[Any, ...]) -> tuple[Array, Array]:
            observation, action, weight = sample
            distribution = policies.distribution(policy, params, observation)
            return objective(distribution, action, weight, entropy_coef), distribution.entropy()

        total, entropy = _gradient_and_sum(of_step, params, samples, mask)
    else:
        network, unpack = jax.vjp(partial(Shallow.pack, policy), params)
        played = (*samples, trajectory.distribution)

        def of_tile(picked: Any, valid: Array, moments: Any = shallow.gated_moments) -> Any:
            return _closed_form(policy, network, picked, valid, entropy_coef, moments)

        if moments_kernel:
            packed, entropy = of_tile(played, mask, partial(moments_kernel, mask=mask))
        else:
            tile = hardware.tuning().shallow_tile
            packed, entropy = tiles.sum_steps(of_tile, (network, 0.0), played, mask, tile)
        (total,) = unpack(packed)
    return jax.tree.map(lambda x: x / mask.shape[1], total), entropy


def policy_gradient(
    policy: Network,
    params: PyTree,
    trajectory: Trajectory,
    weights: Float[Array, "time env"],
    *,
    entropy_coef: ArrayLike = 0.0,
    on_policy: bool = False,
) -> PyTree:
    """The direction of ascent: the mean over environments of the sum over steps of `objective`.

    `on_policy=True` promises that `params` played `trajectory`, so that its recorded
    distributions may be reused. The built-in MLP with one hidden layer then has a closed form.
    """
    return gradient_and_entropy(
        policy, params, trajectory, weights, entropy_coef=entropy_coef, on_policy=on_policy
    )[0]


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
