"""A run's best state so far, which it keeps as a run of its own."""

import math
from collections.abc import Callable
from dataclasses import replace

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.runs import checkpoints, saving
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan


class Best:
    """Of equally good states, the first stays."""

    def __init__(self, run: RunDirectory, algo: Algorithm, score: Callable[[State], float]) -> None:
        self.run, self._record = run.best, replace(run.read_record(), plan=Plan())
        self.updates: int | None = None
        self.mean_return = -math.inf
        self._unsaved: State | None = None
        if self.run.checkpoints():
            if difference := self._record.difference(self.run.read_record(), algo.unused_options):
                raise FileExistsError(f"{self.run.path} holds another run ({difference})")
            # A state's key chooses the episodes that score it, so its score need not be stored.
            state = saving.restore(self.run, algo)
            self.updates, self.mean_return = int(state.updates), score(state)

    def consider(self, state: State, mean_return: float) -> None:
        if mean_return > self.mean_return:
            self._unsaved, self.updates, self.mean_return = state, int(state.updates), mean_return

    def save(self) -> None:
        if (state := self._unsaved) is None:
            return
        with self.run.locked():
            self.run.write_record(self._record)
            # After a crash, one that was saved may be ahead of the run.
            self.run.discard_after(int(state.updates) - 1)
            self.run.write_checkpoint(checkpoints.to_arrays(state))
        self._unsaved = None
