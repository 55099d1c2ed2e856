"""What keeps a policy from settling too soon, or too narrowly."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxpg.options import Options, value_at

# Adam's first steps are full-sized however weak the evidence, and can settle a policy before it has
# met a rare reward. A bonus that stayed would outweigh small rewards for good.
_FADING_ENTROPY_COEF = optax.linear_schedule(0.04, 0.0, 100)
# Scaled up, the smallest cost would outweigh that bonus. So at first, advantages are not.
_FADING_LEAST_DEVIATION = optax.linear_schedule(1.0, 0.0, 10)


def entropy_coef(options: Options, updates: Array) -> Any:
    given = options.entropy_coef
    return value_at(_FADING_ENTROPY_COEF if given is None else given, updates)


def least_advantage_deviation(options: Options, updates: Array) -> Any:
    return _FADING_LEAST_DEVIATION(updates) if options.entropy_coef is None else 0.0


def with_least_std(options: Options, params: PyTree) -> PyTree:
    """Adam's steps do not shrink with the deviation. Below a floor, one step can lose the task."""
    if options.policy is not None or "log_std" not in (layers := params["params"]):
        return params
    least = jnp.log(jnp.minimum(options.min_std, options.initial_std))
    return {"params": {**layers, "log_std": jnp.maximum(layers["log_std"], least)}}
