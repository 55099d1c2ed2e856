"""Sampling in two stages, so that a rollout can draw its randomness ahead."""

from typing import Any, TypeGuard, get_args

import jax
from jaxtyping import Array

from jaxpg.distributions.categorical import Categorical
from jaxpg.distributions.gaussian import Gaussian
from jaxpg.distributions.multi_categorical import MultiCategorical
from jaxpg.distributions.protocol import Distribution

BuiltIn = Categorical | MultiCategorical | Gaussian


def _has_built_in_sampler(distribution: Distribution) -> TypeGuard[BuiltIn]:
    kind: Any = type(distribution)
    return any(kind.sample is x.sample and kind.noise is x.noise for x in get_args(BuiltIn))


def draw_noise(distribution: Distribution, key: Array, steps: int) -> Array:
    """The randomness of `steps` draws, from shapes alone: plain numbers if possible, or keys."""
    if _has_built_in_sampler(distribution):
        return distribution.noise(key, (steps,))
    return jax.random.split(key, steps)


def sample_from_noise(distribution: Distribution, noise: Array) -> Array:
    """The action that one entry from `draw_noise` stands for."""
    if _has_built_in_sampler(distribution):
        return distribution.from_noise(noise)
    return distribution.sample(noise)
