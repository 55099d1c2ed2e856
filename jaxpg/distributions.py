"""The two action distributions. Leading axes are batch axes.

Sampling is split into `noise`, which needs only a key, and `from_noise`, which needs none. That
lets rollouts draw many steps' noise at once, and gives every backend the same random numbers.
"""

import itertools
import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

# Up to this many actions are handled one by one: reducing a tiny axis is slow and does not fuse.
_FEW_ACTIONS = 8


def _parts(values: Array) -> list[Array]:
    """`values` cut along its last axis, which is kept: into single entries if they are few."""
    size = values.shape[-1]
    return [values] if size > _FEW_ACTIONS else [values[..., i : i + 1] for i in range(size)]


def _fold(operation: Any, parts: Iterable[Array]) -> Array:
    """Reduce the last axis of `_parts` to length one."""
    single = (x if x.shape[-1] == 1 else operation.reduce(x, -1, keepdims=True) for x in parts)
    return reduce(operation, single)


def _sum(parts: Iterable[Array]) -> Array:
    return _fold(jnp.add, parts).squeeze(-1)


class Categorical(struct.PyTreeNode):
    """A softmax over the last axis of `logits`. A logit of minus infinity rules its action out."""

    logits: Float[Array, "*batch action"]

    def _softmax(self) -> tuple[list[Array], list[Array], Array]:
        """In `_parts`: the logits less their maximum and their exponentials; and the total."""
        logits = jnp.asarray(self.logits)
        parts = _parts(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
        highest = _fold(jnp.maximum, lax.stop_gradient(parts))
        shifted = [part - highest for part in parts]
        odds = [jnp.exp(part) for part in shifted]
        return shifted, odds, _fold(jnp.add, odds)

    def probs(self) -> Float[Array, "*batch action"]:
        _, odds, total = self._softmax()
        return jnp.concatenate(odds, -1) / total

    def log_prob(self, action: Int[ArrayLike, "..."]) -> Float[Array, "..."]:
        (shifted, _, total), action = self._softmax(), jnp.asarray(action)
        if shifted[0].ndim == 1 and len(shifted[0]) > 1:
            return shifted[0][action] - jnp.log(total[0])
        numbers = _parts(jnp.arange(jnp.shape(self.logits)[-1]))
        pairs = zip(numbers, shifted, strict=True)
        chosen = _sum(jnp.where(action[..., None] == number, part, 0) for number, part in pairs)
        return chosen - jnp.log(total.squeeze(-1))

    def entropy(self) -> Float[Array, "*batch"]:
        shifted, odds, total = self._softmax()
        pairs, total = zip(odds, shifted, strict=True), total.squeeze(-1)
        return jnp.log(total) - _sum(x * jnp.where(x > 0, part, 0) for x, part in pairs) / total

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(jnp.asarray(self.logits), axis=-1).astype(jnp.int32)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
        """Draws of shape `shape + batch`, at a cost of draws plus actions, not their product."""
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.uniform(key, shape + jnp.shape(self.logits)[:-1], jnp.float32)

    def from_noise(self, noise: Array) -> Int[Array, "..."]:
        """Invert the cumulative distribution at uniform `noise`."""
        _, odds, total = self._softmax()
        if odds[0].shape[-1] == 1:
            point = noise * total.squeeze(-1)
            edges = itertools.accumulate(part.squeeze(-1) for part in odds[:-1])
            passed = ((edge <= point).astype(jnp.int32) for edge in edges)
            return sum(passed, jnp.zeros(point.shape, jnp.int32))

        def search(odds: Array, noise: Array) -> Array:
            edges = jnp.cumsum(odds)
            method = "compare_all" if len(odds) <= 16 else "scan_unrolled"
            action = jnp.searchsorted(edges[:-1], noise * edges[-1], side="right", method=method)
            # A parallel sum can round a sliver of probability onto an action that has none.
            return jnp.where(odds[action] > 0, action, odds.argmax()).astype(jnp.int32)

        return jnp.vectorize(search, signature="(a),()->()")(odds[0], noise)


class Gaussian(struct.PyTreeNode):
    """Independent normals along the last axis. `log_std` broadcasts against `mean`."""

    mean: Float[Array, "*batch action"]
    log_std: Float[Array, "..."]

    def log_prob(self, action: Float[ArrayLike, "... action"]) -> Float[Array, "..."]:
        action = jnp.asarray(action)
        if action.shape[-1:] != self.mean.shape[-1:]:
            raise ValueError(
                f"actions of shape {action.shape} do not end in the Gaussian's "
                f"{self.mean.shape[-1]} dimensions"
            )
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return _sum(_parts(-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)))

    def entropy(self) -> Float[Array, "*batch"]:
        each = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return _sum(_parts(jnp.broadcast_to(each, self.mean.shape)))

    def mode(self) -> Float[Array, "*batch action"]:
        return self.mean

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... action"]:
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.normal(key, shape + self.mean.shape, jnp.float32)

    def from_noise(self, noise: Array) -> Float[Array, "... action"]:
        return self.mean + jnp.exp(self.log_std) * noise


Distribution = Categorical | Gaussian


def samples_from_noise(distribution: Distribution) -> bool:
    """Whether its noise can be drawn ahead, from its shapes. A subclass may sample otherwise."""
    kind, base = type(distribution), Gaussian if isinstance(distribution, Gaussian) else Categorical
    return kind.sample is base.sample and kind.noise is base.noise
