"""Times training on several back ends over a range of batch sizes, within a budget of seconds."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.bench.timing import race, timed

_TURN_SECONDS, _ROUNDS = 0.15, 3  # of one timed call, and how many of them
_WARM_UP_SECONDS = 3


class Row(NamedTuple):
    backend: str
    num_envs: int
    steps_per_second: float
    update_seconds: float
    compile_seconds: float


class _Runner:
    """Any number of updates in one compiled loop, always from the same state."""

    def __init__(self, algo: Algorithm, start_from: State | None) -> None:
        def updates(state: State, count: Any) -> State:
            return lax.fori_loop(0, count, lambda _, state: algo.step(state)[0], state)

        state = algo.init(jax.random.key(0), start_from=start_from)
        self.compile_seconds, compiled = timed(lambda: jax.jit(updates).lower(state, 1).compile())
        self.run, count = partial(compiled, state), 1
        while (taken := timed(partial(self.run, count))[0]) < _TURN_SECONDS / 4:
            count *= 4
        self._each = taken / count

    def updates_in(self, seconds: float) -> int:
        return max(1, round(seconds / self._each))


def warmed_up(algo: Algorithm, updates: int) -> State:
    """After so many updates, or a few seconds of them."""
    runner = _Runner(algo, None)
    return runner.run(min(updates, runner.updates_in(_WARM_UP_SECONDS)))


def _side_by_side(runners: dict[str, _Runner], num_envs: int) -> Iterator[Row]:
    counts = {name: runner.updates_in(_TURN_SECONDS) for name, runner in runners.items()}
    results = race({name: partial(runners[name].run, counts[name]) for name in runners}, _ROUNDS)
    for name, result in results.items():
        steps, seconds = int(result["result"].env_steps), result["seconds"]
        compiling = runners[name].compile_seconds
        yield Row(name, num_envs, steps / seconds, seconds / counts[name], compiling)


def _seconds_needed(before: Row | None, num_envs: int) -> float:
    """Going by a smaller batch, whose rate is taken to hold."""
    if before is None:
        return 0
    turn = max(before.update_seconds * num_envs / before.num_envs, _TURN_SECONDS)
    return 1.5 * before.compile_seconds + 1.25 * (_ROUNDS + 2) * turn


def measure(
    build: Callable[..., Algorithm],
    backends: Sequence[str],
    sizes: Sequence[int],
    start_from: State | None,
    deadline: float,
    note: Callable[[str], None],
) -> Iterator[Row]:
    """Sizes must rise. If time is short, the back ends at the end of the list stop first."""
    latest: dict[str, Row | None] = dict.fromkeys(backends)
    for place, size in enumerate(sizes):
        spare, runners = deadline - time.monotonic(), {}
        for name, before in list(latest.items()):
            needed = _seconds_needed(before, size)
            if before and needed > spare:
                note(f"{name} stops before {size:,} environments, for lack of time")
                del latest[name]
                continue
            try:
                runners[name] = _Runner(build(backend=name, num_envs=size), start_from)
            except (ValueError, jax.errors.JaxRuntimeError) as error:  # such as too little memory
                note(f"{name} skips {size:,} environments: {str(error).splitlines()[0]}")
            spare -= needed * len(sizes[place:])  # it keeps time for its later sizes too
        for row in _side_by_side(runners, size):
            note(f"timed {row.backend} at {size:,} environments")
            latest[row.backend] = row
            yield row
