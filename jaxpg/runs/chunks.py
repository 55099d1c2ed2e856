"""Training in compiled chunks of a fraction of a second, between which the host can act."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.metrics import Metrics
from jaxpg.algorithms.state import State
from jaxpg.runs.log import Columns, numbered

_SECONDS = 0.25
_MOST_UPDATES = 2048
_GROWTH = 8


class Chunk(NamedTuple):
    """Some consecutive updates."""

    state: State  # after the last
    metrics: Columns  # one entry per update, named as in metrics.csv
    seconds: float  # that they took

    @property
    def updates(self) -> int:
        return int(self.metrics["update"][-1])


def compile_in_background(function: Callable[..., Any], *example: Any) -> Callable[[], Any]:
    """Trace now, and return what waits for the executable. XLA compiles outside Python's lock."""
    pool = ThreadPoolExecutor(1)
    compiled = pool.submit(jax.jit(function).lower(*example).compile)
    pool.shutdown(wait=False)
    return compiled.result


class Stepper:
    """The number of updates in a chunk is traced, so one program runs every chunk.

    Where chunks end, which depends on the clock, therefore changes no result.
    """

    def __init__(self, algo: Algorithm, example: State) -> None:
        shapes = jax.eval_shape(algo.step, example)[1]
        self.diagnostics = tuple(shapes.diagnostics)

        def advance(state: State, count: jax.Array) -> tuple[State, Metrics]:
            def step(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
                state, metrics = algo.step(carry[0])
                return state, jax.tree.map(lambda all, x: all.at[index].set(x), carry[1], metrics)

            empty = jax.tree.map(lambda x: jnp.zeros(_MOST_UPDATES, x.dtype), shapes)
            return lax.fori_loop(0, count, step, (state, empty))

        self.wait_until_compiled = compile_in_background(advance, example, np.int32(0))

    def chunks(
        self, state: State, total: int, seconds: float = 0.0, pauses: Iterable[int] = ()
    ) -> Iterator[Chunk]:
        """Train to `total` updates.

        A chunk ends at each of the rising update counts `pauses`, where the clock stands still.
        """
        advance = self.wait_until_compiled()
        done, steps = int(state.updates), int(state.env_steps)
        if done >= total:
            return
        ends = itertools.chain((pause for pause in pauses if pause > done), [total])
        end, count, clock = next(ends), 1, time.perf_counter()
        running = advance(state, np.int32(count))
        while done < total:
            state, padded = jax.block_until_ready(running)
            metrics = {name: np.asarray(x)[:count] for name, x in padded.by_name().items()}
            elapsed, clock = time.perf_counter() - clock, time.perf_counter()
            columns = numbered(metrics, done, steps)
            columns["seconds"] = seconds + np.linspace(0, elapsed, count + 1)[1:]
            done, steps, seconds = done + count, columns["env_steps"][-1], seconds + elapsed
            chunk, is_pause = Chunk(state, columns, elapsed), done in (end, total)
            if is_pause:
                yield chunk
                clock = time.perf_counter()
            if done < total:
                end = min(next(ends) if is_pause else end, total)
                fitting = max(1, int(count * _SECONDS / elapsed))
                count = min(fitting, _GROWTH * count, _MOST_UPDATES, end - done)
                running = advance(state, np.int32(count))
            if not is_pause:  # the device works on while the host handles this chunk
                yield chunk
