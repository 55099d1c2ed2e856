"""Stage two: rewards become the weights of the log-probability gradients.

Arrays are time first and environment second. Statistics span the devices of `axis_name`.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpg import checks
from jaxpg.compute import hardware, native
from jaxpg.compute.hardware import AxisName, global_max, global_sum
from jaxpg.options import BASELINES, NORMALIZATIONS, RETURNS

Steps = Float[Array, "time env"]
Mask = Bool[Array, "time env"]


def _same_shape(**arrays: Any) -> None:
    shapes = {name: jnp.shape(array) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 2 for shape in shapes.values()):
        raise ValueError(f"expected arrays of one shape, (time, env), but got {shapes}")


def accumulate(later: Array, term: Array, discount: Any) -> Array:
    """One step of the recursion behind every return and advantage."""
    return term + discount * later


def discounted_sums(terms: Steps, discount: ArrayLike) -> Steps:
    """`y[t] = terms[t] + discount[t] * y[t + 1]`. The discount is one number, or one per step."""
    terms = jnp.asarray(terms, jnp.result_type(terms, float))
    discount = jnp.asarray(discount, terms.dtype)
    per_step = discount.ndim > 0
    if not hardware.on_cpu():
        # A few large launches in place of one per step.
        def compose(later: Any, earlier: Any) -> tuple[Array, Array]:
            return accumulate(later[0], *earlier), earlier[1] * later[1]

        discounts = discount if per_step else jnp.full((len(terms), 1), discount)
        return lax.associative_scan(compose, (terms, discounts), reverse=True)[0]

    def step(later: Array, now: Any) -> tuple[Array, Array]:
        total = accumulate(later, now[0], now[1] if per_step else discount)
        return total, total

    steps = terms, discount if per_step else None
    last = jnp.zeros_like(terms[0])
    return native.in_one_call(lambda: lax.scan(step, last, steps, reverse=True)[1])


def to_go(reward: Steps, mask: Mask, gamma: ArrayLike) -> Steps:
    """The discounted reward from each step to the end of its episode."""
    _same_shape(reward=reward, mask=mask)
    return discounted_sums(jnp.where(mask, reward, 0), gamma)


def _centred(
    values: Steps, mask: Mask, axis: int | None, axis_name: AxisName
) -> tuple[Steps, Array]:
    """`values` less their mean along `axis`, and their number there."""
    # Subtracting one element first makes equal values exactly zero, and not rounding noise.
    pivot = lax.stop_gradient(jnp.where(mask, values, -jnp.inf)).max(axis, keepdims=True)
    shifted = jnp.where(mask, values - global_max(pivot, axis_name), 0)
    sums = shifted.sum(axis, keepdims=True), mask.sum(axis, shifted.dtype, keepdims=True)
    total, count = global_sum(sums, axis_name)
    return jnp.where(mask, shifted - total / jnp.maximum(count, 1), 0), count


def less_leave_one_out(values: Steps, mask: Mask, axis_name: AxisName = None) -> Steps:
    """Each value less the mean of the other episodes running at that step, if there are any."""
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
    """Zero mean and unit sample deviation, over the batch or within each episode.

    A deviation below `least_deviation` counts as that much.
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
    """REINFORCE's weight for each step, and zero in the padding. `values` is a critic's output."""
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
        result = less_leave_one_out(result, mask, axis_name)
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
) -> Steps:
    """Generalised advantage estimates. Add `values` to get the critic's targets.

    `next_values` are those of the observations that the steps led to, before any reset: a time
    limit ends the sum, but only a terminal state is worth nothing.
    """
    _same_shape(
        reward=reward,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    errors = reward + gamma * jnp.where(terminated, 0, next_values) - values
    return discounted_sums(errors, jnp.where(terminated | truncated, 0, gamma * gae_lambda))
