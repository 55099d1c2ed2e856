"""What keeps a new policy from settling too soon, unless `entropy_coef` is given."""

from typing import Any

import optax
from jaxtyping import Array

from jaxpg.options import Options

# Adam's first steps are full-sized however weak the evidence, and can settle a policy before it has
# met a rare reward. A bonus that stayed would outweigh small rewards for good.
_FADING_ENTROPY_COEF = optax.linear_schedule(0.04, 0.0, 100)
# Scaled up, the smallest cost would outweigh that bonus. So at first, advantages are not.
_FADING_LEAST_DEVIATION = optax.linear_schedule(1.0, 0.0, 10)


def entropy_coef(options: Options, updates: Array) -> Any:
    return _FADING_ENTROPY_COEF(updates) if options.entropy_coef is None else options.entropy_coef


def least_advantage_deviation(options: Options, updates: Array) -> Any:
    return _FADING_LEAST_DEVIATION(updates) if options.entropy_coef is None else 0.0
