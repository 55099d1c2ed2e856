"""Shows training as it goes, on standard error: a bar on a terminal, and plain lines off one."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jaxpg.cli.output import note, quantity
from jaxpg.runs.log import EVALUATION

if TYPE_CHECKING:
    from jaxpg.runs.chunks import Chunk

_SECONDS_PER_LINE = 2.0


@contextmanager
def display(unit: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives `show(done, text)`."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}"
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, refresh_per_second=4) as bar:
            task = bar.add_task("compiling", total=total, completed=done)
            yield lambda done, text: bar.update(task, completed=done, description=text)
        return
    shown = -math.inf

    def show(done: int, text: str) -> None:
        nonlocal shown
        if done == total or time.monotonic() - shown >= _SECONDS_PER_LINE:
            note(f"{unit} {done}/{total}  {text}".rstrip())
            shown = time.monotonic()

    yield show


class Meter:
    """A training callback that keeps this process's totals, and shows the latest figures."""

    def __init__(self, show: Callable[[int, str], None], env_steps: int) -> None:
        self.env_steps, self.seconds, self.skipped = env_steps, 0.0, 0
        self._show, self._return, self._evaluation = show, "-", ""

    def __call__(self, chunk: "Chunk") -> None:
        metrics = chunk.metrics
        steps = int(metrics["env_steps"][-1])
        rate = (steps - self.env_steps) / chunk.seconds
        self.env_steps, self.seconds = steps, self.seconds + chunk.seconds
        self.skipped += int(metrics["skipped"].sum())
        if len(returns := metrics["episode_return"][metrics["episodes"] > 0]):
            self._return = f"{returns[-1]:.4g}"
        if not math.isnan(score := metrics.get(EVALUATION, [math.nan])[-1]):
            self._evaluation = f"  eval {score:.4g}"
        skipped = f"  {self.skipped} skipped" if self.skipped else ""
        text = f"return {self._return}{self._evaluation}  {quantity(rate)} steps/s{skipped}"
        self._show(chunk.updates, text)
