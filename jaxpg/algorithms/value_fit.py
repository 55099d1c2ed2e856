"""How well values fitted their targets, before they were trained on them."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.collectives import AxisName, global_sum
from jaxpg.returns import Steps


class ValueFit(NamedTuple):
    """The means of the first step. Counted from there, the squares of large returns keep digits."""

    first_error: Array
    first_target: Array

    @classmethod
    def of(cls, values: Steps, targets: Steps, axis_name: AxisName) -> Self:
        firsts = jnp.stack([targets[0] - values[0], targets[0], jnp.ones_like(targets[0])])
        error, target, envs = global_sum(lax.stop_gradient(firsts).sum(1), axis_name)
        return cls(error / envs, target / envs)

    def terms(self, value: Array, target: Array) -> list[Array]:
        """What is to be summed over the steps."""
        error, target = target - value - self.first_error, target - self.first_target
        return [jnp.ones_like(error, jnp.int32), error, target, error**2, target**2]

    def diagnostics(self, sums: list[Array], axis_name: AxisName) -> dict[str, Array]:
        """Over all devices, from the sums on this one."""
        count, *sums = global_sum(lax.stop_gradient(sums), axis_name)
        error, target, error_squared, target_squared = (total / count for total in sums)
        unexplained, variance = error_squared - error**2, target_squared - target**2
        return {
            "value_loss": (unexplained + (self.first_error + error) ** 2) / 2,
            "explained_variance": jnp.where(variance > 0, 1 - unexplained / variance, jnp.nan),
        }
