"""Continuous actions."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpg.distributions.sampler import Sampler


class Gaussian(Sampler):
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

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return jax.random.normal(key, shape + self.mean.shape, jnp.float32)

    def from_noise(self, noise: Array) -> Float[Array, "... action"]:
        return self.mean + jnp.exp(self.log_std) * noise
