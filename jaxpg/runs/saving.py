"""Saves an algorithm with its state, and loads them again."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State, check_made_with
from jaxpg.runs import checkpoints
from jaxpg.runs.checkpoints import Arrays
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

_OPTIMIZER_FIELDS = "opt_state", "critic_opt_state"


def shapes(algo: Algorithm) -> State:
    return jax.eval_shape(algo.init, jax.random.key(0))


def _with_adam_moved(saved: Arrays, wanted: Iterable[str]) -> Arrays:
    """Clipping and decay change where the built-in optimiser keeps Adam's count and moments."""

    def role(name: str) -> tuple[str, str]:
        return name.partition(".")[0], name.rpartition(".")[2]

    adam = {role(name): x for name, x in saved.items() if role(name)[0] in _OPTIMIZER_FIELDS}
    others = {name: x for name, x in saved.items() if role(name) not in adam}
    return others | {name: adam[role(name)] for name in wanted if role(name) in adam}


def _part(named: Mapping[str, Any], field: str) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name.partition(".")[0] == field}


def restore(run: RunDirectory, algo: Algorithm) -> State:
    """The latest state. Fields that it lacks, being older or overridden, start as in `init`."""
    like, saved = shapes(algo), run.read_checkpoint()
    wanted = checkpoints.array_shapes(like)
    fields = [name.partition(".")[0] for name in wanted]
    exact: tuple[str, ...] = ("params",)
    if "optimizer" in run.read_record().own:  # passed again, so it must be the same
        exact += ("opt_state",)
    elif algo.options.optimizer is None:
        saved = _with_adam_moved(saved, wanted)
    else:
        saved = _with_adam_moved(saved, [])

    @cache
    def fresh() -> Arrays:
        key = checkpoints.from_arrays(_part(saved, "key"), {"key": like.key})["key"]
        return checkpoints.to_arrays(algo.init(jax.random.fold_in(key, 2**32 - 2)))

    arrays: Arrays = {}
    for field in dict.fromkeys([*fields, *exact]):
        part, needed = _part(saved, field), _part(wanted, field)
        if field == "actors" and any(x.shape != needed.get(name) for name, x in part.items()):
            part = {}  # another batch, so its episodes begin afresh
        if field == "actors" or not (part or field in exact):
            part |= {name: fresh()[name] for name in needed if name not in part}
        arrays |= part
    return checkpoints.from_arrays(arrays, like)


def restore_learned(run: RunDirectory, algo: Algorithm, *others: str) -> State:
    """The latest policy and its count of updates, and those `others` fields that both sides have.

    The rest is None, so `algo` may have another batch or optimiser, or be another algorithm.
    """
    like, saved = shapes(algo), run.read_checkpoint()
    shared = [name for name in others if _part(saved, name) and getattr(like, name) is not None]
    fields = {
        name: getattr(like, name) for name in ("params", "observation_stats", "updates", *shared)
    }
    arrays = {name: x for field in fields for name, x in _part(saved, field).items()}
    nothing: dict[str, Any] = dict.fromkeys(("opt_state", "key", "env_steps"))
    return State(**checkpoints.from_arrays(arrays, fields), **nothing, made_with=like.made_with)


def claim(run: RunDirectory, record: Record, algo: Algorithm, state: State) -> Record:
    """Make `run` ready for `state`, unless that would overwrite another run or a later state.

    Returns `record`, with the names that the run already has for the user's own objects.
    """
    if np.ndim(state.updates):
        raise ValueError("state holds a population: take one member, with jax.tree.map")
    arrays = checkpoints.to_arrays(state)
    checkpoints.from_arrays(arrays, like := shapes(algo))  # what is saved must open again
    check_made_with(state, like.made_with)
    if not run.holds_run():
        run.write_record(record)
        return record
    earlier = run.read_record()
    if difference := record.difference(earlier, algo.unused_options):
        raise FileExistsError(
            f"{run.path} holds a run with other settings ({difference}): choose another"
        )
    if run.checkpoints():
        saved = run.read_checkpoint()
        is_same = checkpoints.checksum(saved) == checkpoints.checksum(
            {name: array for name, array in arrays.items() if name in saved}
        )
        if saved["updates"] >= arrays["updates"] and not is_same:
            raise FileExistsError(
                f"{run.path} holds a run at update {saved['updates']}, which this state, at "
                f"update {arrays['updates']}, does not follow: choose another"
            )
        run.discard_after(int(saved["updates"]))
    return replace(record, env=earlier.env, networks=earlier.networks)


def save(directory: str | os.PathLike[str], algo: Algorithm, state: State) -> None:
    """Write a run that `load` and the commands open. Saving a later state adds a checkpoint.

    Args:
        directory: A new one, or one that holds an earlier state of the same run.
        algo: From `reinforce`, `a2c` or `ppo`.
        state: One of its states.

    Example:
        >>> algo = jaxpg.reinforce("CartPole-v1", hidden=(16,))
        >>> jaxpg.save("runs/example", algo, algo.init(jax.random.key(0)))
        >>> algo, state = jaxpg.load("runs/example", learning_rate=0.02)
        >>> algo.options.hidden
        (16,)
    """
    if not (isinstance(algo, Algorithm) and isinstance(state, State)):
        raise TypeError("save takes (directory, algo, state), from reinforce, a2c or ppo")
    run = RunDirectory(directory)
    with run.locked():
        claim(run, Record.of(algo, Plan()), algo, state)
        run.write_checkpoint(checkpoints.to_arrays(state))


def load(directory: str | os.PathLike[str], **keywords: Any) -> tuple[Algorithm, State]:
    """The algorithm of a saved run, and its latest state. Nothing in the run is executed.

    Args:
        directory: From `save`, `fit` or the command line.
        **keywords: A run does not store your own objects, so pass them again: `env=`, `policy=`,
            `critic=` or `optimizer=`. Others, such as `mesh=` or `learning_rate=`, override the
            saved options. With another `num_envs`, the episodes in progress begin afresh.
    """
    run = RunDirectory(directory)
    algo = run.read_record().build(**keywords)
    return algo, restore(run, algo)
