"""Saves an algorithm with its state, and loads them again."""

import os
from typing import Any

import jax
import numpy as np

from jaxpg.algorithms.interface import Algorithm, State
from jaxpg.runs import checkpoints
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record


def shapes(algo: Algorithm) -> State:
    return jax.eval_shape(algo.init, jax.random.key(0))


def restore(run: RunDirectory, algo: Algorithm) -> State:
    return checkpoints.from_arrays(run.read_checkpoint(), shapes(algo))


def claim(run: RunDirectory, record: Record, algo: Algorithm, state: State) -> None:
    """Make `run` ready for `state`, unless that would overwrite another run or a later state."""
    if np.ndim(state.updates):
        raise ValueError("state holds a population: take one member, with jax.tree.map")
    arrays = checkpoints.to_arrays(state)
    checkpoints.from_arrays(arrays, shapes(algo))  # what is saved must open again
    if not run.holds_run():
        run.write_record(record)
        return
    if run.read_record() != record:
        raise FileExistsError(f"{run.path} holds a run with other settings: choose another")
    if run.checkpoints():
        saved = run.read_checkpoint()
        is_same = checkpoints.checksum(saved) == checkpoints.checksum(arrays)
        if saved["updates"] >= arrays["updates"] and not is_same:
            raise FileExistsError(
                f"{run.path} holds a run at update {saved['updates']}, which this state, at "
                f"update {arrays['updates']}, does not follow: choose another"
            )
        run.discard_after(int(saved["updates"]))


def save(directory: str | os.PathLike[str], algo: Algorithm, state: State) -> None:
    """Write a run that `load` and the commands open. Saving a later state adds a checkpoint."""
    if not (isinstance(algo, Algorithm) and isinstance(state, State)):
        raise TypeError("save takes (directory, algo, state), from reinforce, a2c or ppo")
    run = RunDirectory(directory)
    with run.locked():
        claim(run, Record.of(algo, Plan()), algo, state)
        run.write_checkpoint(checkpoints.to_arrays(state))


def load(directory: str | os.PathLike[str], **keywords: Any) -> tuple[Algorithm, State]:
    """The algorithm of a saved run, and its latest state. Nothing in the run is executed.

    A run does not store your own objects, so pass them again: `env=`, `policy=`, `critic=` or
    `optimizer=`. Other keywords, such as `mesh=` or `learning_rate=`, override the saved options.
    """
    run = RunDirectory(directory)
    algo = run.read_record().build(**keywords)
    return algo, restore(run, algo)
