"""A payoff matrix in the form that float32 holds best, and what two strategies earn in it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class GameMetrics(NamedTuple):
    """How good a pair of strategies is, in the payoff's own units."""

    value: Array  # what the row player expects
    nash_conv: Array  # the sum of both players' gains from a best response
    row_guarantee: Array  # the row player gets at least this, whatever the other does
    column_guarantee: Array  # the column player concedes at most this


def _matrix(payoff: Any) -> Any:
    if isinstance(payoff, jax.core.Tracer):
        matrix: Any = jnp.asarray(payoff, float)
    else:
        try:
            matrix = np.asarray(payoff).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"payoff must be a matrix of real numbers, with rows of one length, not "
                f"{payoff!r:.60}"
            ) from error
        if not np.isfinite(matrix).all():
            raise ValueError("payoff must be finite, but it holds NaN or infinity")
        if abs(matrix).max(initial=0) > (limit := float(jnp.finfo(jnp.result_type(float)).max) / 2):
            raise ValueError(f"payoff is too large to report on: keep it within {limit:.1g}")
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(
            f"payoff must be a non-empty matrix, not shape {matrix.shape}; "
            "write a single row as [[1, 2, 3]]"
        )
    return matrix


class Game(NamedTuple):
    """The payoff is `centre + span * table`, and the table runs from -1/2 to 1/2."""

    table: Float[Array, "row column"]
    centre: Array
    span: Array

    @classmethod
    def of(cls, payoff: Any) -> "Game":
        # Centred while still in float64, so that a large offset costs no digits.
        matrix = _matrix(payoff)
        low, high = matrix.min(), matrix.max()
        centre, span = low / 2 + high / 2, high - low
        table = (matrix - centre) / (span + (span == 0))
        return cls(*(jnp.asarray(x, float) for x in (table, centre, span)))

    def rewards(self, row: Array, column: Array) -> tuple[Array, Array]:
        """For each player, what each action earns against the other's probabilities."""
        return (
            jnp.matmul(self.table, column, precision="highest"),
            -jnp.matmul(row, self.table, precision="highest"),
        )

    def metrics(self, row: Array, rewards: tuple[Array, Array]) -> GameMetrics:
        value, floor, ceiling = (row * rewards[0]).sum(), -rewards[1].max(), rewards[0].max()
        gap = self.span * jnp.maximum(ceiling - floor, 0)  # rounding can take it below zero
        value, floor, ceiling = (self.centre + self.span * x for x in (value, floor, ceiling))
        return GameMetrics(value, gap, floor, ceiling)
