"""A run's directory. Every change to it leaves a run that opens, wherever it is cut short."""

import os
import shutil
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxpg.runs import files, migrations
from jaxpg.runs.record import Plan, Record

if TYPE_CHECKING:
    from jaxpg.runs.checkpoints import Arrays

SWEEP_RECORD = "sweep.json"
_KEPT_CHECKPOINTS = 2


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.metrics = self.path / "metrics.csv"
        self._record = self.path / "run.json"
        self._checkpoints = self.path.resolve() / "checkpoints"  # Orbax needs absolute paths

    def holds_run(self) -> bool:
        return any(path.exists() for path in (self._record, self.metrics, self._checkpoints))

    def refuse_if_taken(self) -> None:
        if self.holds_run():
            raise FileExistsError(f"{self.path} already holds a run: resume it, or choose another")
        if (self.path / SWEEP_RECORD).exists():
            raise FileExistsError(f"{self.path} holds a sweep: choose another")

    @property
    def best(self) -> "RunDirectory":
        return RunDirectory(self.path / "best")

    def check_can_keep_best(self, plan: Plan) -> None:
        """Raise if that is planned, and `best` is another run, or has since been trained on."""
        is_other = self.best.holds_run() and not self.holds_run()
        if plan.keep_best and (is_other or self.best.metrics.exists()):
            raise FileExistsError(f"{self.best.path} holds a run of its own: move it away")

    def locked(self) -> AbstractContextManager[None]:
        return files.locked(self.path)

    def read_record(self) -> Record:
        if not self._record.is_file() and (self.path / SWEEP_RECORD).exists():
            raise FileNotFoundError(
                f"{self.path} is a sweep: name a run in it, like {self.best.path}"
            )
        if not self._record.is_file():
            raise FileNotFoundError(f"{self.path} is not a run: it has no {self._record.name}")
        with files.reading(self._record):
            return Record.from_json(self._record.read_bytes())

    def write_record(self, record: Record) -> None:
        files.replace_whole(self._record, record.to_json().encode())

    def checkpoints(self) -> list[int]:
        """The update counts that have one, newest first."""
        names = (path.name for path in self._checkpoints.glob("*"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def read_checkpoint(self) -> "Arrays":
        """The newest that is intact."""
        from jaxpg.runs import checkpoints

        damaged: list[str] = []
        for updates in self.checkpoints():
            try:
                arrays = checkpoints.read(self._checkpoints / str(updates))
            except Exception:  # Orbax reports damage with many types, Exception itself included
                damaged.append(str(updates))
                continue
            if damaged:
                message = f"checkpoint {damaged[0]} of {self.path} is damaged: using {updates}"
                warnings.warn(message, stacklevel=2)
            return migrations.upgraded_arrays(arrays)
        found = f": {', '.join(damaged)} cannot be read" if damaged else ""
        raise ValueError(f"{self.path} has no intact checkpoint{found}")

    def discard_after(self, updates: int) -> None:
        """Remove unfinished checkpoints, and those past `updates`, which must be damaged."""
        for path in self._checkpoints.glob("[0-9]*"):
            if not path.name.isdecimal() or int(path.name) > updates:
                shutil.rmtree(path)

    def write_checkpoint(self, arrays: "Arrays") -> None:
        from jaxpg.runs import checkpoints

        updates, earlier = int(arrays["updates"]), self.checkpoints()
        if updates in earlier:
            return
        try:
            if "\\" in self._checkpoints.as_posix():
                raise ValueError("Orbax takes a backslash in a name for a separator")
            checkpoints.write(path := self._checkpoints / str(updates), arrays)
            if not earlier:  # in case Orbax misreads the path in some other way
                checkpoints.read(path)
        except Exception as error:
            self.discard_after(max(earlier, default=-1))
            # TensorStore appends its own source locations, in brackets.
            cause = str(error).partition(" [source")[0].partition(" [tensorstore")[0]
            raise OSError(f"cannot write a checkpoint in {self.path}: {cause}") from error
        for old in earlier[_KEPT_CHECKPOINTS - 1 :]:
            shutil.rmtree(self._checkpoints / str(old))


def check_can_hold_runs(folder: Path) -> None:
    """Raise unless a run can be saved in `folder`, by saving a tiny one and removing it."""
    with files.trial_folder(folder) as scratch:
        RunDirectory(scratch).write_checkpoint({"updates": np.array(0)})
