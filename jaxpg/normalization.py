"""Running statistics that standardise observations and scale rewards."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, PyTree

from jaxpg import returns
from jaxpg.backends import Backend
from jaxpg.collectives import AxisName, global_sum
from jaxpg.returns import Mask, Steps

# The first update sees raw values, and a rare feature has a tiny deviation. This bounds both.
_LIMIT = 10.0
# Larger values only stand in for infinity, and their squares would overflow.
_LARGEST = 1e15


class RunningMoments(struct.PyTreeNode):
    """Each feature has its own, over those of its values that were finite."""

    count: Array
    mean: Array
    variance: Array

    @classmethod
    def start(cls, shape: tuple[int, ...] = ()) -> "RunningMoments":
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.ones(shape))

    def updated(self, values: Array, mask: Mask, axis_name: AxisName) -> "RunningMoments":
        """With the steps inside `mask` added, by the pairwise rule that avoids cancellation."""
        values = values.astype(jnp.result_type(values, self.mean))
        inside = mask.reshape(mask.shape + (1,) * self.mean.ndim) & (abs(values) < _LARGEST)
        sums = jnp.where(inside, values - self.mean, 0).sum((0, 1)), inside.sum((0, 1), float)
        total, added = global_sum(sums, axis_name)
        shift, count = total / jnp.maximum(added, 1), jnp.maximum(self.count + added, 1)
        deviations = jnp.where(inside, values - (self.mean + shift), 0)
        squares = global_sum((deviations**2).sum((0, 1)), axis_name)
        old = self.count / count
        variance = old * self.variance + squares / count + old * (1 - old) * shift**2
        moments = RunningMoments(count, self.mean + shift * added / count, variance)
        usable = (added > 0) & jnp.isfinite(variance)
        return jax.tree.map(lambda new, old: jnp.where(usable, new, old), moments, self)


def start_observations(shapes: PyTree, left_alone: Iterable[Any]) -> list[RunningMoments | None]:
    """Statistics for each leaf of an observation, or None for one that is left alone."""
    pairs = zip(jax.tree.leaves(shapes), left_alone, strict=True)
    return [None if is_left else RunningMoments.start(leaf.shape) for leaf, is_left in pairs]


def update_observations(
    statistics: list[RunningMoments | None], observations: PyTree, mask: Mask, axis_name: AxisName
) -> list[RunningMoments | None]:
    pairs = zip(statistics, jax.tree.leaves(observations), strict=True)
    return [moments and moments.updated(leaf, mask, axis_name) for moments, leaf in pairs]


def normalize(statistics: list[RunningMoments | None], observation: PyTree) -> PyTree:
    def standardized(moments: RunningMoments | None, leaf: Array) -> Array:
        if moments is None:
            return leaf
        scaled = (leaf - moments.mean) * jax.lax.rsqrt(moments.variance + 1e-8)
        return jnp.clip(scaled, -_LIMIT, _LIMIT)

    leaves, structure = jax.tree.flatten(observation)
    return jax.tree.unflatten(structure, map(standardized, statistics, leaves))


def scale(statistics: RunningMoments, reward: Steps) -> Steps:
    """Divide by the root mean square: unlike the deviation, it is not zero for equal returns."""
    return reward * jax.lax.rsqrt(statistics.variance + statistics.mean**2 + 1e-16)


def discounted_so_far(
    reward: Steps, ended: Mask, gamma: ArrayLike, carried: Array, backend: str | Backend = "auto"
) -> Steps:
    """At each step, the discounted sum of its episode's rewards up to it."""
    discount = jnp.where(jnp.roll(ended, 1, axis=0), 0, gamma)
    # A discount of zero would not keep infinity or NaN out of all later episodes.
    terms = jnp.where(jnp.isfinite(reward), reward, 0).at[0].add(gamma * carried)
    return returns.discounted_sums(terms[::-1], discount[::-1], backend=backend)[::-1]
