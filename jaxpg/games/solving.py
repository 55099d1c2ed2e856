"""Self-play until it is close enough to an equilibrium."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxpg import checks
from jaxpg.games.play import self_play

_TOLERANCE = 1e-3
# As shares of the payoff's range. The floor on the logits leaves a NashConv of about 1e-6.
_FINEST, _COARSEST = 3e-6, 1e-4
_MOST_UPDATES, _MOST_PRODUCTS = 2_000_000, 2 * 10**11


class Solution(NamedTuple):
    """Two strategies, and how good they are, worked out in 64 bits from the payoff as given.

    Args:
        row, column: Each player's probabilities.
        value: What the row player expects. The game's own value is within `nash_conv` of it.
        nash_conv: The sum of both players' gains from a best response.
        tolerance: The NashConv that was asked for.
        updates: How many were made.
    """

    row: Float[np.ndarray, " row"]
    column: Float[np.ndarray, " column"]
    value: float
    nash_conv: float
    tolerance: float
    updates: int

    @property
    def converged(self) -> bool:
        return self.nash_conv <= self.tolerance


def solve(payoff: Any, tolerance: float | None = None, max_updates: int | None = None) -> Solution:
    """Train by `self_play` until NashConv is within `tolerance`, and give the best pair seen.

    It runs on the host, so it cannot be traced. Check `converged` in the result.

    Args:
        payoff: A matrix of what the row player wins from the column player.
        tolerance: Default: 0.001, but between 3e-6 and 1e-4 of the payoff's range.
        max_updates: When to give up. Default: 2 million, or fewer for a game above 100,000 entries.

    Example:
        >>> solution = jaxpg.games.solve([[2, -1], [-1, 1]])
        >>> print(solution.converged, solution.row.round(2))
        True [0.4 0.6]
    """
    algo = self_play(payoff)
    matrix = np.asarray(payoff, np.float64)
    lowest, span = matrix.min(), np.ptp(matrix)
    matrix = matrix - lowest  # so that a large offset costs no digits
    if tolerance is None:
        tolerance = float(np.clip(_TOLERANCE, _FINEST * span, _COARSEST * span))
    tolerance = checks.non_negative("tolerance", tolerance)
    if max_updates is None:
        max_updates = max(min(_MOST_UPDATES, _MOST_PRODUCTS // matrix.size), 1)
    max_updates = checks.count("max_updates", max_updates)

    def measured(state: Any, updates: int) -> Solution:
        logits = (np.asarray(x, np.float64) for x in (state.row_logits, state.column_logits))
        row, column = (odds / odds.sum() for odds in (np.exp(x - x.max()) for x in logits))
        # Not by BLAS, whose threads would then spin on the cores that training needs.
        earned, conceded = np.einsum("rc,c->r", matrix, column), np.einsum("r,rc->c", row, matrix)
        value, gap = lowest + (row * earned).sum(), max(earned.max() - conceded.min(), 0)
        return Solution(row, column, float(value), float(gap), tolerance, updates)

    per_look = 2000 if matrix.size <= 1000 else 200  # a small game's take a millisecond
    state, done = algo.init(jax.random.key(0)), 0
    best = measured(state, done)
    while not best.converged and done < max_updates:
        count = min(per_look, max_updates - done)
        state, done = algo.train(state, count)[0], done + count
        best = min(best, measured(state, done), key=lambda solution: solution.nash_conv)
    return best._replace(updates=done)
