"""Stage two: rewards become the weights of the log-probability gradients.

Arrays are time first and environment second. Statistics span the devices of `axis_name`.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpg import backends, checks
from jaxpg.backends import Backend
from jaxpg.collectives import AxisName, global_max, global_sum
from jaxpg.options import BASELINES, NORMALIZATIONS, RETURNS

__all__ = ["advantages", "discounted_sums", "standardize", "to_go", "weights"]

Steps = Float[Array, "time env"]
Mask = Bool[Array, "time env"]


def _same_shape(**arrays: Any) -> None:
    shapes = {name: jnp.shape(array) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 2 for shape in shapes.values()):
        raise ValueError(f"expected arrays of one shape, (time, env), but got {shapes}")


def discounted_sums(terms: Steps, discount: ArrayLike, *, backend: str | Backend = "auto") -> Steps:
    """`y[t] = terms[t] + discount[t] * y[t + 1]`, the recursion behind returns and advantages.

    Args:
        terms: What is summed.
        discount: One number, or one per step.
        backend: What computes it, as for the algorithms.
    """
    terms = jnp.asarray(terms, jnp.result_type(terms, float))
    return backends.resolve(backend).discounted_sums(terms, jnp.asarray(discount, terms.dtype))


def to_go(reward: Steps, mask: Mask, gamma: ArrayLike, *, backend: str | Backend = "auto") -> Steps:
    """The discounted reward from each step to the end of its episode.

    Args:
        reward: Of whole episodes, one in each column.
        mask: The steps inside them.
        gamma: The discount.
        backend: What computes it, as for the algorithms.

    Example:
        >>> print(jaxpg.returns.to_go(jnp.ones((3, 1)), jnp.ones((3, 1), bool), gamma=0.5).T)
        [[1.75 1.5  1.  ]]
    """
    _same_shape(reward=reward, mask=mask)
    return discounted_sums(jnp.where(mask, reward, 0), gamma, backend=backend)


def _centred(
    values: Steps, mask: Mask, axis: int | None, axis_name: AxisName
) -> tuple[Steps, Array]:
    """Subtract the mean along `axis`. Also gives the number of values there."""
    # Subtracting one element first makes equal values exactly zero, and not rounding noise.
    pivot = lax.stop_gradient(jnp.where(mask, values, -jnp.inf)).max(axis, keepdims=True)
    shifted = jnp.where(mask, values - global_max(pivot, axis_name), 0)
    sums = shifted.sum(axis, keepdims=True), mask.sum(axis, shifted.dtype, keepdims=True)
    total, count = global_sum(sums, axis_name)
    return jnp.where(mask, shifted - total / jnp.maximum(count, 1), 0), count


def _subtract_leave_one_out_mean(values: Steps, mask: Mask, axis_name: AxisName) -> Steps:
    """That is the mean of the other episodes running at each step, or zero if there are none."""
    centred, count = _centred(values, mask, 1, axis_name)
    less_others = centred * (count / jnp.maximum(count - 1, 1))
    return jnp.where(count > 1, less_others, jnp.where(mask, values, 0))


def standardize(
    values: Steps,
    mask: Mask,
    *,
    per_episode: bool = False,
    least_deviation: ArrayLike = 0.0,
    axis_name: AxisName = None,
) -> Steps:
    """Subtract the mean, and divide by the sample deviation.

    Args:
        values: One per step.
        mask: The steps that count. The others become zero.
        per_episode: Use each column's own statistics, and not the batch's.
        least_deviation: A deviation below this counts as this much.
        axis_name: The mapped axes, if any, over which the batch is split.
    """
    axis, axis_name = (0, None) if per_episode else (None, axis_name)
    centred, count = _centred(values, mask, axis, axis_name)
    squares = global_sum((centred**2).sum(axis, keepdims=True), axis_name)
    # The floor keeps the square root's derivative finite.
    deviation = jnp.sqrt(jnp.maximum(squares / jnp.maximum(count - 1, 1), 1e-30))
    return centred / (jnp.maximum(deviation, least_deviation) + 1e-8)


def weights(
    reward_to_go: Steps,
    mask: Mask,
    *,
    returns: str = "to_go",
    baseline: str = "leave_one_out",
    normalize: str = "none",
    values: Steps | None = None,
    axis_name: AxisName = None,
) -> Steps:
    """REINFORCE's weight for each step, and zero in the padding.

    Args:
        reward_to_go: From `to_go`.
        mask: The steps inside episodes.
        returns: "to_go", or "trajectory" to give every step its whole episode's return.
        baseline: What is subtracted: "leave_one_out" (the mean of the other episodes running at
            that step), "value" or "none".
        normalize: Over what the result is standardised: "none", "batch" or "episode".
        values: A critic's estimates, for `baseline="value"`.
        axis_name: The mapped axes, if any, over which the batch is split.

    Example:
        >>> print(jaxpg.returns.weights(jnp.array([[1.0, 2.0, 6.0]]), jnp.ones((1, 3), bool)))
        [[-3.  -1.5  4.5]]
    """
    _same_shape(reward_to_go=reward_to_go, mask=mask)
    baseline = checks.choice("baseline", baseline, BASELINES)
    normalize = checks.choice("normalize", normalize, NORMALIZATIONS)
    if (baseline == "value") != (values is not None):
        raise ValueError('baseline="value" and values= must be given together')
    whole = checks.choice("returns", returns, RETURNS) == "trajectory"
    result = jnp.where(mask, reward_to_go[:1] if whole else reward_to_go, 0)
    if values is not None:
        _same_shape(values=values, mask=mask)
        result = jnp.where(mask, result - values, 0)
    elif baseline == "leave_one_out":
        result = _subtract_leave_one_out_mean(result, mask, axis_name)
    if normalize == "none":
        return result
    return standardize(result, mask, per_episode=normalize == "episode", axis_name=axis_name)


def advantages(
    reward: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Mask,
    truncated: Mask,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
    *,
    backend: str | Backend = "auto",
) -> Steps:
    """Generalised advantage estimates. Add `values` to get the critic's targets.

    Args:
        reward: Of a segment.
        values: The critic's estimates before each step.
        next_values: Those of the observations that the steps led to, before any restart.
        terminated: Where an episode ended. The sum stops, and the next value counts as zero.
        truncated: Where one was cut short. The sum stops, and the next value counts.
        gamma: The discount.
        gae_lambda: From 0, for one-step errors, to 1, for whole returns.
        backend: What computes it, as for the algorithms.

    Example:
        >>> ones, last = jnp.ones((2, 1)), jnp.array([[False], [True]])
        >>> print(jaxpg.returns.advantages(ones, ones, ones, last, last & False, 0.5, 1.0).T)
        [[0.5 0. ]]
    """
    _same_shape(
        reward=reward,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    errors = reward + gamma * jnp.where(terminated, 0, next_values) - values
    discount = jnp.where(terminated | truncated, 0, gamma * gae_lambda)
    return discounted_sums(errors, discount, backend=backend)
