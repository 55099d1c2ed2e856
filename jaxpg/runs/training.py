"""The loop around training: metrics, checkpoints, callbacks and the reasons to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from jaxpg import checks
from jaxpg.algorithms.interface import Algorithm, State
from jaxpg.runs import checkpoints, log, saving
from jaxpg.runs.chunks import Chunk, Stepper, compile_in_background
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

Callback = Callable[[Chunk], Any]

CHECKPOINT_SECONDS = 5.0
_MOST_SKIPPED = 20  # updates in a row


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, and deliver the first on leaving."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    handlers = {x: signal.signal(x, lambda number, _: received.append(number)) for x in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


def _evaluation_points(total: int) -> Iterator[int]:
    """Every 5 updates, and later every tenth of the way so far."""
    updates = 0
    while (updates := updates + max(5, updates // 10)) < total:
        yield updates


def _not_finite(chunk: Chunk, streak: int) -> FloatingPointError:
    ended = chunk.metrics["episodes"][-1] > 0
    if ended and not np.isfinite(chunk.metrics["episode_return"][-1]):
        cause = "the environment's rewards are not finite"
    else:
        cause = "observations or rewards are not finite, or the learning rate is too high"
    return FloatingPointError(
        f"stopped at update {chunk.updates}, after {streak} updates in a row were skipped for "
        f"a gradient that was not finite: {cause}"
    )


class Trainer:
    """Compilation starts as soon as one is made, from a state or just its shapes."""

    def __init__(self, algo: Algorithm, example: State, plan: Plan) -> None:
        self.algo, self.example, self.plan = algo, example, plan
        self.stepper = Stepper(algo, example)
        self._evaluator: Callable[[], Any] | None = None

    def start_compiling_evaluation(self) -> Callable[[], Any]:
        def returns(state: State) -> jax.Array:
            # Training only splits its key in two, so it never meets this one.
            key = jax.random.fold_in(state.key, 2**32 - 1)
            return self.algo.evaluate(state, key, self.plan.episodes)

        self._evaluator = self._evaluator or compile_in_background(returns, self.example)
        return self._evaluator

    def mean_return(self, state: State) -> float:
        """Over fresh episodes."""
        evaluate = self.start_compiling_evaluation()()
        return float(np.asarray(evaluate(state), float).mean())

    def train(self, state: State, run: RunDirectory | None, callbacks: Sequence[Callback]) -> State:
        """Train to the plan's end or target. `run` must be locked, and have its record."""
        total, target, first = self.plan.updates or 0, self.plan.target_return, int(state.updates)
        pauses = set() if target is None else set(_evaluation_points(total))
        seconds, streak = log.rewind(run.metrics, first) if run else 0.0, 0

        def has_arrived() -> bool:
            return target is not None and self.mean_return(state) >= target

        def checkpoint() -> float:
            if run:
                log.sync(run.metrics)  # first, so that no checkpoint is ahead of the metrics
                run.write_checkpoint(checkpoints.to_arrays(state))
            return time.monotonic()

        with _deferred_signals():
            saved_at = checkpoint()
        if first and has_arrived():
            return state
        self.stepper.wait_until_compiled()
        with _deferred_signals() as signals:
            for chunk in self.stepper.chunks(state, total, seconds, sorted(pauses)):
                if run:
                    log.append(run.metrics, chunk.metrics)
                state, skipped = chunk.state, chunk.metrics["skipped"]
                streak = streak + len(skipped) if skipped.all() else int(skipped[::-1].argmin())
                try:
                    for callback in callbacks:
                        callback(chunk)
                    if streak >= min(_MOST_SKIPPED, total):
                        raise _not_finite(chunk, streak)
                except BaseException:
                    checkpoint()
                    raise
                if signals or (chunk.updates in pauses and has_arrived()):
                    break
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    saved_at = checkpoint()
            checkpoint()
        return state


def fit(
    algo: Algorithm,
    state: State,
    num_updates: int,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    target_return: float | None = None,
    episodes: int = 100,
) -> State:
    """`algo.train`, with the host in the loop. It is not pure, and memory stays flat.

    Args:
        num_updates: How many more updates to make.
        out: A run directory for metrics and checkpoints: a new one, or the one `state` came from.
        callback: Called with each `Chunk` of updates, a few times a second.
        target_return: Stop once the mean over `episodes` fresh episodes reaches this.
    """
    mesh = algo.options.mesh
    plan = Plan(
        updates=int(state.updates) + checks.count("num_updates", num_updates),
        episodes=checks.count("episodes", episodes),
        target_return=target_return and checks.real("target_return", target_return),
        devices=1 if mesh is None else mesh.size,
    )
    run = None if out is None else RunDirectory(out)
    with ExitStack() as stack:
        if run:
            stack.enter_context(run.locked())
            saving.claim(run, record := Record.of(algo, plan), algo, state)
            run.write_record(record)
        return Trainer(algo, state, plan).train(state, run, [callback] if callback else [])
