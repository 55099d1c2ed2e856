"""What a policy's actions are drawn from: a protocol, and two distributions that follow it."""

import itertools
import math
from typing import Any, Protocol, TypeGuard, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

_FEW_ACTIONS = 8  # more are searched, and not compared one by one


@runtime_checkable
class Distribution(Protocol):
    """Any pytree with these methods. jaxpg calls them for one observation at a time.

    An action is an integer for a `Discrete` space, and a flat vector for a `Box`.
    """

    def sample(self, key: Array, /) -> Array:
        """One action.

        Args:
            key: A random key.
        """

    def log_prob(self, action: Array, /) -> Float[Array, ""]:
        """The logarithm of an action's probability or density, summed over its dimensions.

        Args:
            action: One that `sample` gave.
        """

    def entropy(self) -> Float[Array, ""]:
        """The entropy or an estimate of it, for the entropy bonus and the metrics."""

    def mode(self) -> Array:
        """The action of greedy play."""


class Categorical(struct.PyTreeNode):
    """A softmax over the last axis. Leading axes are batch axes.

    Args:
        logits: One per action. Minus infinity rules its action out.

    Example:
        >>> choices = jaxpg.Categorical(jnp.log(jnp.array([1.0, 3.0, 0.0])))
        >>> print(choices.probs().round(2), choices.mode())
        [0.25 0.75 0.  ] 1
    """

    logits: Float[Array, "*batch action"]

    def _shifted_logits(self) -> Float[Array, "*batch action"]:
        logits = jnp.asarray(self.logits)
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return logits - lax.stop_gradient(logits).max(-1, keepdims=True)

    def probs(self) -> Float[Array, "*batch action"]:
        """Each action's probability."""
        odds = jnp.exp(self._shifted_logits())
        return odds / odds.sum(-1, keepdims=True)

    def log_prob(self, action: Int[ArrayLike, "..."]) -> Float[Array, "..."]:
        """The logarithm of an action's probability.

        Args:
            action: Its index. It broadcasts against the batch.
        """
        pick = jnp.vectorize(lambda logits, index: logits[index], signature="(a),()->()")
        shifted, action = self._shifted_logits(), jnp.asarray(action).astype(jnp.int32)
        return pick(shifted, action) - jnp.log(jnp.exp(shifted).sum(-1))

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats."""
        odds = jnp.exp(shifted := self._shifted_logits())
        total = odds.sum(-1)
        return jnp.log(total) - (odds * jnp.where(odds > 0, shifted, 0)).sum(-1) / total

    def mode(self) -> Int[Array, "*batch"]:
        """The likeliest action."""
        return jnp.argmax(jnp.asarray(self.logits), axis=-1).astype(jnp.int32)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
        """Draws of shape `shape + batch`, at a cost of draws plus actions, not their product.

        Args:
            key: A random key.
            shape: How many draws for each distribution of the batch.
        """
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """The randomness of `sample`, which needs only shapes, and so can be drawn ahead.

        Args:
            key, shape: As for `sample`.
        """
        return jax.random.uniform(key, shape + jnp.shape(self.logits)[:-1], jnp.float32)

    def from_noise(self, noise: Array) -> Int[Array, "..."]:
        """The rest of `sample`.

        Args:
            noise: From `noise`.
        """
        odds = jnp.exp(self._shifted_logits())
        return jnp.vectorize(_inverse_cdf, signature="(a),()->()")(odds, noise)


def _inverse_cdf(odds: Float[Array, " action"], quantile: Array) -> Int[Array, ""]:
    if len(odds) <= _FEW_ACTIONS:
        *edges, total = itertools.accumulate(odds)
        return sum((edge <= quantile * total for edge in edges), jnp.int32(0))
    sums, method = jnp.cumsum(odds), "compare_all" if len(odds) <= 16 else "scan_unrolled"
    action = jnp.searchsorted(sums[:-1], quantile * sums[-1], side="right", method=method)
    # A parallel sum can round a sliver of probability onto an action that has none.
    return jnp.where(odds[action] > 0, action, odds.argmax()).astype(jnp.int32)


class Gaussian(struct.PyTreeNode):
    """Independent normals along the last axis. Leading axes are batch axes.

    Args:
        mean: One per dimension of the action.
        log_std: The logarithms of the standard deviations. It broadcasts against `mean`.

    Example:
        >>> normal = jaxpg.Gaussian(mean=jnp.zeros(2), log_std=jnp.zeros(()))
        >>> print(f"{normal.log_prob(jnp.zeros(2)):.4f}")  # -log(2 pi)
        -1.8379
    """

    mean: Float[Array, "*batch action"]
    log_std: Float[Array, "..."]

    def log_prob(self, action: Float[ArrayLike, "... action"]) -> Float[Array, "..."]:
        """The logarithm of an action's density.

        Args:
            action: A vector. It broadcasts against the batch.
        """
        action = jnp.asarray(action)
        if action.shape[-1:] != self.mean.shape[-1:]:
            raise ValueError(
                f"actions of shape {action.shape} do not end in the Gaussian's "
                f"{self.mean.shape[-1]} dimensions"
            )
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """The differential entropy, in nats."""
        each = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return jnp.broadcast_to(each, self.mean.shape).sum(-1)

    def mode(self) -> Float[Array, "*batch action"]:
        """The mean."""
        return self.mean

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... action"]:
        """Draws of shape `shape + mean.shape`.

        Args:
            key: A random key.
            shape: How many draws for each distribution of the batch.
        """
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """The randomness of `sample`, which needs only shapes, and so can be drawn ahead.

        Args:
            key, shape: As for `sample`.
        """
        return jax.random.normal(key, shape + self.mean.shape, jnp.float32)

    def from_noise(self, noise: Array) -> Float[Array, "... action"]:
        """The rest of `sample`.

        Args:
            noise: From `noise`.
        """
        return self.mean + jnp.exp(self.log_std) * noise


def _has_built_in_sampler(distribution: Distribution) -> TypeGuard[Categorical | Gaussian]:
    kind: Any = type(distribution)
    return any(kind.sample is x.sample and kind.noise is x.noise for x in (Categorical, Gaussian))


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
