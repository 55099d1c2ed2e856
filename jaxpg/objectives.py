"""The functions of one sample whose gradients the algorithms follow."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxpg.distributions import Distribution


def objective(
    distribution: Distribution, action: Array, weight: ArrayLike, entropy_coef: ArrayLike = 0.0
) -> Array:
    """The function whose gradient is the score-function estimate, plus an entropy bonus."""
    return _with_bonus(weight * distribution.log_prob(action), distribution, entropy_coef)


def _with_bonus(value: Any, distribution: Distribution, entropy_coef: ArrayLike) -> Array:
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
