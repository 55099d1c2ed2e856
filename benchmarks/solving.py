"""Time to solve CartPole, measured in one way for every library. It needs only JAX."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

SOLVED = 475  # the mean over 100 fresh episodes


def time_to_solve(
    init: Callable[[jax.Array], Any],
    advance: Callable[[Any], Any],
    evaluate: Callable[[Any, jax.Array], jax.Array],
    seeds: int = 9,
    patience: float = 5.0,
) -> float:
    """The median over seeds of the seconds spent in `advance`, once compiled, until solved."""

    def seconds(seed: int) -> float:
        state, total, key = init(jax.random.key(seed)), 0.0, jax.random.key(seed + 1000)
        jax.block_until_ready(advance(advance(state)))
        while total < patience:
            start = time.perf_counter()
            state = jax.block_until_ready(advance(state))
            total += time.perf_counter() - start
            key, fresh = jax.random.split(key)
            if evaluate(state, fresh).mean() >= SOLVED:
                return total
        return math.inf

    return statistics.median(map(seconds, range(100, 100 + seeds)))
