"""The loop around training: metrics, checkpoints, callbacks and the reasons to stop."""

import heapq
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from jaxpg import checks
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.runs import checkpoints, log, saving, signals
from jaxpg.runs.best import Best
from jaxpg.runs.chunks import Chunk, Stepper, compile_in_background
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

Callback = Callable[[Chunk], Any]

CHECKPOINT_SECONDS = 5.0
_MOST_SKIPPED = 20  # updates in a row


def _target_points(total: int) -> Iterator[int]:
    """Every 5 updates, and later every tenth of the way so far."""
    updates = 0
    while (updates := updates + max(5, updates // 10)) < total:
        yield updates


def _skipped_in_a_row(chunk: Chunk, before: int) -> int:
    skipped = chunk.metrics["skipped"]
    return before + len(skipped) if skipped.all() else int(skipped[::-1].argmin())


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
        self.seconds = 0.0  # of training, earlier processes' included
        self.best: Best | None = None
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

    def _with_evaluation(self, chunk: Chunk) -> Chunk:
        if not self.plan.eval_every:
            return chunk
        column = np.full(len(chunk.metrics["update"]), math.nan)
        if chunk.updates % self.plan.eval_every == 0:
            column[-1] = self.mean_return(chunk.state)
            if self.best:
                self.best.consider(chunk.state, column[-1])
        return chunk._replace(metrics={**chunk.metrics, log.EVALUATION: column})

    def train(self, state: State, run: RunDirectory | None, callbacks: Sequence[Callback]) -> State:
        """Train to the plan's end or target. `run` must be locked, and have its record."""
        total, target, first = self.plan.updates or 0, self.plan.target_return, int(state.updates)
        every, looks = self.plan.eval_every, [] if target is None else list(_target_points(total))
        if run and self.plan.keep_best:
            self.best = Best(run, self.algo, self.mean_return)
        optional = [*self.stepper.diagnostics, *([log.EVALUATION] if every else [])]
        self.seconds = log.rewind(run.metrics, first, optional) if run else 0.0
        streak = 0

        def pauses(done: int) -> Iterator[int]:
            return heapq.merge(looks, range(done - done % every, total, every) if every else ())

        def has_arrived() -> bool:
            return target is not None and self.mean_return(state) >= target

        def checkpoint() -> float:
            if run:
                # The metrics and the best state first, so that no checkpoint is ahead of them.
                log.sync(run.metrics)
                if self.best:
                    self.best.save()
                run.write_checkpoint(checkpoints.to_arrays(state))
            return time.monotonic()

        with signals.deferred():
            saved_at = checkpoint()
        arrived = first > 0 and has_arrived()
        self.stepper.wait_until_compiled()
        # A signal's handler runs once the run is saved. If it returns, training goes on.
        while not arrived and int(state.updates) < total:
            with signals.deferred() as received:
                chunks = self.stepper.chunks(state, total, self.seconds, pauses(int(state.updates)))
                for chunk in map(self._with_evaluation, chunks):
                    if run:
                        log.append(run.metrics, chunk.metrics)
                    state, self.seconds = chunk.state, self.seconds + chunk.seconds
                    streak = _skipped_in_a_row(chunk, streak)
                    try:
                        for callback in callbacks:
                            callback(chunk)
                        if streak >= min(_MOST_SKIPPED, total):
                            raise _not_finite(chunk, streak)
                    except BaseException:
                        checkpoint()
                        raise
                    arrived = chunk.updates in looks and has_arrived()
                    if arrived or received:
                        break
                    if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                        saved_at = checkpoint()
                saved_at = checkpoint()
        return state


def fit(
    algo: Algorithm,
    state: State,
    num_updates: int,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    target_return: float | None = None,
    eval_every: int | None = None,
    keep_best: bool = False,
    episodes: int = 100,
) -> State:
    """`algo.train`, with the host in the loop. It is not pure, and memory stays flat.

    Args:
        algo: From `reinforce`, `a2c` or `ppo`.
        state: Where training starts.
        num_updates: How many more updates to make.
        out: A run directory for metrics and checkpoints: a new one, or the one `state` came from.
        callback: Called with each `Chunk` of updates, a few times a second.
        target_return: Stop once the mean over fresh episodes reaches this.
        eval_every: Whenever the state's count of updates is a multiple of this, log that mean as
            `eval_return`. Training is the same with and without it.
        keep_best: Keep the state whose `eval_return` is highest, as the run `best` inside `out`.
            Without `eval_every`, there are about 20 evaluations.
        episodes: How many fresh episodes make an evaluation.

    Example:
        >>> algo = jaxpg.reinforce("CartPole-v1")
        >>> state = jaxpg.fit(algo, algo.init(jax.random.key(0)), 1000, target_return=475)
        >>> print(state.updates < 100)
        True
    """
    mesh = algo.options.mesh
    plan = Plan(
        updates=int(state.updates) + checks.count("num_updates", num_updates),
        episodes=checks.count("episodes", episodes),
        target_return=target_return and checks.real("target_return", target_return),
        devices=1 if mesh is None else mesh.size,
        eval_every=None if eval_every is None else checks.count("eval_every", eval_every),
        keep_best=checks.flag("keep_best", keep_best),
    )
    if out is None and keep_best:
        raise ValueError("keep_best has no effect without out, the directory to keep it in")
    if out is None and eval_every and not callback:
        raise ValueError("eval_every has no effect without out or callback, which get the results")
    run = None if out is None else RunDirectory(out)
    with ExitStack() as stack:
        if run:
            stack.enter_context(run.locked())
            run.check_can_keep_best(plan)
            run.write_record(saving.claim(run, Record.of(algo, plan), algo, state))
        return Trainer(algo, state, plan).train(state, run, [callback] if callback else [])
