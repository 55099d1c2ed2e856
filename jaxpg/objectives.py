"""The functions of one step that the algorithms maximise."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxpg.distributions import Distribution

__all__ = ["clipped_objective", "objective", "value_objective"]


def objective(
    distribution: Distribution, action: Array, weight: ArrayLike, entropy_coef: ArrayLike = 0.0
) -> Array:
    """`weight * log pi(action) + entropy_coef * entropy`, whose gradient is the policy gradient.

    Args:
        distribution: The policy's, under the parameters that are differentiated.
        action: The one that was taken.
        weight: Its return or advantage.
        entropy_coef: The weight of the entropy bonus.
    """
    return _with_bonus(weight * distribution.log_prob(action), distribution, entropy_coef)


def clipped_objective(
    distribution: Distribution,
    action: Array,
    weight: Array,
    old_log_prob: Array,
    clip: ArrayLike,
    entropy_coef: ArrayLike = 0.0,
) -> Array:
    """PPO's objective: `min(ratio * weight, clip(ratio, 1 - clip, 1 + clip) * weight)`.

    Args:
        distribution, action, weight, entropy_coef: As for `objective`.
        old_log_prob: The action's, when it was taken. `ratio` is its new probability over that one.
        clip: Nothing is gained by moving `ratio` further than this from 1.

    Example:
        >>> choices = jaxpg.Categorical(jnp.zeros(2))  # the action has doubled in probability
        >>> print(jaxpg.objectives.clipped_objective(choices, 0, 1.0, jnp.log(0.25), clip=0.2))
        1.2
    """
    ratio = jnp.exp(distribution.log_prob(action) - old_log_prob)
    value = jnp.minimum(ratio * weight, jnp.clip(ratio, 1 - clip, 1 + clip) * weight)
    return _with_bonus(value, distribution, entropy_coef)


def value_objective(value: Any, target: Array) -> Array:
    """`-(value - target)**2 / 2`, which a critic maximises.

    Args:
        value: Its estimate, under the parameters that are differentiated.
        target: What that should have been.
    """
    return -0.5 * (value - target) ** 2


def _with_bonus(value: Any, distribution: Distribution, entropy_coef: ArrayLike) -> Array:
    if isinstance(entropy_coef, int | float) and entropy_coef == 0:
        return value
    return value + entropy_coef * distribution.entropy()
