"""Timing that blocks on results, and keeps compilation apart."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int = 5) -> dict[str, dict[str, Any]]:
    """Per contender: its median `seconds`, its `compile` seconds and its last `result`.

    They take turns, so that a slow spell of the machine falls on all of them. Compilation is
    what the first call, which is not counted, takes beyond the others.
    """

    def turn(function: Callable[[], Any]) -> tuple[float, Any]:
        seconds, result = timed(function)
        # XLA frees its memory after the result is ready, which would stall whoever comes next.
        time.sleep(min(seconds / 4, 2))
        return seconds, result

    first = {name: turn(function)[0] for name, function in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(rounds):
        for name, function in contenders.items():
            seconds, results[name] = turn(function)
            times[name].append(seconds)
    medians = {name: statistics.median(times[name]) for name in contenders}
    return {
        name: {
            "seconds": seconds,
            "compile": max(first[name] - seconds, 0),
            "result": results[name],
        }
        for name, seconds in medians.items()
    }
