"""The two action distributions. Leading axes are batch axes.

Sampling is split into `noise`, which needs only a key, and `from_noise`, which needs none. That
lets rollouts draw many steps' noise at once, and gives every backend the same random numbers.
"""

import itertools
import math
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

# Up to this many actions are handled one by one: reducing a tiny axis is slow and does not fuse.
_FEW_ACTIONS = 8


def _fold(operation: jnp.ufunc, values: Array) -> Array:
    if values.shape[-1] > _FEW_ACTIONS:
        return operation.reduce(values, axis=-1)
    return reduce(operation, jnp.unstack(values, axis=-1))


class Categorical(struct.PyTreeNode):
    """A softmax over the last axis of `logits`. A logit of minus infinity rules its action out."""

    logits: Float[Array, "*batch action"]

    def _shifted(self) -> Array:
        logits = jnp.asarray(self.logits)
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return logits - _fold(jnp.maximum, lax.stop_gradient(logits))[..., None]

    def log_probs(self) -> Float[Array, "*batch action"]:
        shifted = self._shifted()
        return shifted - jnp.log(_fold(jnp.add, jnp.exp(shifted)))[..., None]

    def probs(self) -> Float[Array, "*batch action"]:
        odds = jnp.exp(self._shifted())
        return odds / _fold(jnp.add, odds)[..., None]

    def log_prob(self, action: Int[ArrayLike, "..."]) -> Float[Array, "..."]:
        log_probs, action = self.log_probs(), jnp.asarray(action)
        if log_probs.ndim == 1 and len(log_probs) > _FEW_ACTIONS:
            return log_probs[action]
        chosen = action[..., None] == jnp.arange(log_probs.shape[-1])
        return _fold(jnp.add, jnp.where(chosen, log_probs, 0))

    def entropy(self) -> Float[Array, "*batch"]:
        probs = self.probs()
        return -_fold(jnp.add, probs * jnp.where(probs > 0, self.log_probs(), 0))

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(jnp.asarray(self.logits), axis=-1).astype(jnp.int32)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
        """Draws of shape `shape + batch`, at a cost of draws plus actions, not their product."""
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.uniform(key, shape + self.logits.shape[:-1], jnp.float32)

    def from_noise(self, noise: Array) -> Int[Array, "..."]:
        """Invert the cumulative distribution at uniform `noise`."""
        odds = jnp.exp(self._shifted())
        if odds.shape[-1] <= _FEW_ACTIONS:
            *edges, total = itertools.accumulate(odds[..., i] for i in range(odds.shape[-1]))
            point = noise * total
            passed = ((edge <= point).astype(jnp.int32) for edge in edges)
            return sum(passed, jnp.zeros(point.shape, jnp.int32))

        def search(odds: Array, noise: Array) -> Array:
            edges = jnp.cumsum(odds)
            method = "compare_all" if len(odds) <= 64 else "scan_unrolled"
            action = jnp.searchsorted(edges[:-1], noise * edges[-1], side="right", method=method)
            # A parallel sum can round a sliver of probability onto an action that has none.
            return jnp.where(odds[action] > 0, action, odds.argmax()).astype(jnp.int32)

        return jnp.vectorize(search, signature="(a),()->()")(odds, noise)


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
        return _fold(jnp.add, -0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Float[Array, "*batch"]:
        each = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return _fold(jnp.add, jnp.broadcast_to(each, self.mean.shape))

    def mode(self) -> Float[Array, "*batch action"]:
        return self.mean

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... action"]:
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.normal(key, shape + self.mean.shape, jnp.float32)

    def from_noise(self, noise: Array) -> Float[Array, "... action"]:
        return self.mean + jnp.exp(self.log_std) * noise


Distribution = Categorical | Gaussian
