"""One choice among several."""

import itertools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpg.distributions.sampler import Sampler

_FEW_ACTIONS = 8  # more are searched, and not compared one by one


class Categorical(Sampler):
    """A softmax over the last axis. Leading axes are batch axes.

    Sampling costs as much as the draws plus the actions, and not their product.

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

    def masked(self, mask: Bool[ArrayLike, "*batch action"]) -> Self:
        """Only the allowed actions. If there are none, the first is certain, and has no gradient.

        Args:
            mask: True or nonzero for each action that is allowed.
        """
        allowed, logits = jnp.asarray(mask, bool), jnp.asarray(self.logits)
        if allowed.shape[-1:] != logits.shape[-1:] or allowed.ndim > logits.ndim:
            raise ValueError(
                f"action_mask has the shape {allowed.shape}, but the logits have {logits.shape}"
            )
        is_last_resort = (jnp.arange(logits.shape[-1]) == 0) & ~allowed.any(-1, keepdims=True)
        otherwise = jnp.where(is_last_resort, 0.0, -jnp.inf)
        return self.replace(logits=jnp.where(allowed, logits, otherwise))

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

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.uniform(key, shape + jnp.shape(self.logits)[:-1], jnp.float32)

    def from_noise(self, noise: Array) -> Int[Array, "..."]:
        odds = jnp.exp(self._shifted_logits())
        return jnp.vectorize(inverse_cdf, signature="(a),()->()")(odds, noise)


def inverse_cdf(odds: Float[Array, " action"], quantile: Array) -> Int[Array, ""]:
    if len(odds) <= _FEW_ACTIONS:
        *edges, total = itertools.accumulate(odds)
        return sum((edge <= quantile * total for edge in edges), jnp.int32(0))
    sums, method = jnp.cumsum(odds), "compare_all" if len(odds) <= 16 else "scan_unrolled"
    action = jnp.searchsorted(sums[:-1], quantile * sums[-1], side="right", method=method)
    # A parallel sum can round a sliver of probability onto an action that has none.
    return jnp.where(odds[action] > 0, action, odds.argmax()).astype(jnp.int32)
