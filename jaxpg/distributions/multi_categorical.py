"""Several choices at once."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpg.distributions.categorical import Categorical, inverse_cdf
from jaxpg.distributions.sampler import Sampler


class MultiCategorical(Sampler):
    """An action in several parts, each with a softmax. It is a vector of integers, one per part.

    Args:
        logits: For each part, one per choice. Leading axes are batch axes.
        joint_mask: Which combinations are allowed, with one axis per part. They keep their
            relative probabilities. Without it, the parts are independent.

    Example:
        >>> choices = jaxpg.MultiCategorical((jnp.zeros(2), jnp.arange(3.0)))
        >>> print(choices.mode(), choices.masked(jnp.array([[1, 0, 0], [0, 1, 0]])).mode())
        [0 2] [1 1]
    """

    logits: Sequence[Float[Array, "*batch choice"]]
    joint_mask: Bool[Array, "..."] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(jnp.shape(x)[-1] for x in self.logits)

    def masked(self, mask: Any) -> Self:
        """Only the allowed actions, as for `Categorical`.

        Args:
            mask: An array with one axis per part is a joint mask. Masks for each part come as a
                tuple, as the rows of an array, or end to end in one vector.
        """
        sizes, batch = self.sizes, jnp.shape(self.logits[0])[:-1]
        if not isinstance(mask, tuple | list):
            mask = jnp.asarray(mask, bool)
            if mask.shape == batch + sizes:
                earlier = self.joint_mask
                return self.replace(joint_mask=mask if earlier is None else mask & earlier)
            if mask.shape == (*batch, sum(sizes)):
                mask = jnp.split(mask, list(itertools.accumulate(sizes[:-1])), -1)
            elif mask.shape == (*batch, len(sizes), *set(sizes)):
                mask = jnp.unstack(mask, axis=-2)
        if not isinstance(mask, tuple | list) or len(mask) != len(sizes):
            raise ValueError(
                f"action_mask has the shape {jax.tree.map(jnp.shape, mask)}, but must have "
                f"{sizes} as a joint mask, or be a tuple with one vector for each part"
            )
        pairs = zip(self._parts(), mask, strict=True)
        return self.replace(logits=tuple(part.masked(x).logits for part, x in pairs))

    def _parts(self) -> list[Categorical]:
        return [Categorical(jnp.asarray(x)) for x in self.logits]

    def _combinations(self) -> Categorical:
        """Over all of them, with the last part changing fastest."""
        assert self.joint_mask is not None
        logits, *others = (part.logits for part in self._parts())
        for other in others:
            logits = lax.collapse(logits[..., None] + other[..., None, :], -2)
        return Categorical(logits).masked(lax.collapse(self.joint_mask, -len(self.sizes)))

    def _part_by_part(self, noise: Array) -> Array:
        """Draws each part, given those before it."""

        def of_one(probs: Array, noise: Array) -> Array:
            action = []
            for size, quantile in zip(self.sizes, noise, strict=True):
                rows = probs.reshape(size, -1)
                action.append(inverse_cdf(rows.sum(1), quantile))
                probs = rows[action[-1]]
            return jnp.stack(action).astype(jnp.int32)

        return jnp.vectorize(of_one, signature="(c),(p)->(p)")(self._combinations().probs(), noise)

    def log_prob(self, action: Int[ArrayLike, "... part"]) -> Float[Array, "..."]:
        """The logarithm of an action's probability.

        Args:
            action: An index for each part. It broadcasts against the batch.
        """
        indices = jnp.unstack(jnp.asarray(action), axis=-1)
        if self.joint_mask is None:
            pairs = zip(self._parts(), indices, strict=True)
            return sum((part.log_prob(index) for part, index in pairs), jnp.float32(0))
        flat = jnp.int32(0)
        for size, index in zip(self.sizes, indices, strict=True):
            flat = flat * size + index.astype(jnp.int32)
        return self._combinations().log_prob(flat)

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats."""
        if self.joint_mask is None:
            return sum((part.entropy() for part in self._parts()), jnp.float32(0))
        return self._combinations().entropy()

    def mode(self) -> Int[Array, "*batch part"]:
        """The likeliest action."""
        if self.joint_mask is None:
            return jnp.stack([part.mode() for part in self._parts()], -1)
        likeliest = self._combinations().probs().argmax(-1)
        # Looked up, since jax2onnx cannot translate `unravel_index` in a batch.
        actions = jnp.array(np.indices(self.sizes).reshape(len(self.sizes), -1).T, jnp.int32)
        return jnp.take(actions, likeliest, axis=0)

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        batch = jnp.shape(self.logits[0])[:-1]
        return jax.random.uniform(key, (*shape, *batch, len(self.sizes)), jnp.float32)

    def from_noise(self, noise: Array) -> Int[Array, "... part"]:
        if self.joint_mask is None:
            return jnp.stack([x.from_noise(noise[..., i]) for i, x in enumerate(self._parts())], -1)
        return self._part_by_part(noise)
