"""Trains the members of a sweep under `vmap`, in groups that fit memory, on every device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.metrics import Metrics
from jaxpg.algorithms.state import State
from jaxpg.backends import devices as hardware
from jaxpg.sizes import even_split, size_in_bytes
from jaxpg.sweeps.grid import Grid, Setting

# `batch_bytes` leaves out XLA's temporary copies, and the device may have other work.
_SHARE_OF_MEMORY = 0.25


class Outcome(NamedTuple):
    """What one member's training left."""

    state: State
    metrics: Metrics
    mean_return: Array


def _outcome(algo: Algorithm, seed: Array, updates: int, episodes: int) -> Outcome:
    key = jax.random.key(seed)
    state, metrics = algo.train(algo.init(key), updates)
    # Every setting meets the same fresh episodes for a seed, which sharpens comparisons.
    returns = algo.evaluate(state, jax.random.fold_in(key, 2**32 - 1), episodes)
    return Outcome(state, metrics, returns.mean())


def _member_bytes(algo: Algorithm, updates: int) -> int:
    state_bytes = size_in_bytes(jax.eval_shape(algo.init, jax.random.key(0)))
    # An update holds the old state, the new one and the gradient.
    return algo.batch_bytes + 3 * state_bytes + 4 * len(Metrics._fields) * updates


def layout(members: int, devices: int, max_members: int) -> tuple[int, int]:
    """How many devices to use, and how many members each takes at a time: at most `max_members`."""
    _, group = even_split(members, devices * max(max_members, 1))
    width = -(-group // devices)
    return -(-group // width), width


def _train_program(
    grid: Grid,
    members: list[tuple[Setting, int]],
    traced: list[str],
    devices: Sequence[Any],
    width: int,
) -> Iterator[list[Outcome]]:
    """The outcomes of members whose settings differ only in `traced`, a group at a time."""

    def member(seed: Array, values: Setting) -> Outcome:
        with jax.default_device(devices[0]):  # for which its back end is chosen
            algo = grid.build(members[0][0] | values)
        return _outcome(algo, seed, grid.preset.updates, grid.preset.episodes)

    # Each device runs its own loops, and never waits for another's long episodes.
    mesh, split = Mesh(devices, ("members",)), PartitionSpec("members")
    program = jax.jit(
        jax.shard_map(jax.vmap(member), mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    )
    size = len(devices) * width
    for first in range(0, len(members), size):
        group = members[first : first + size]
        padded = group + group[-1:] * (size - len(group))  # so that one compilation serves all
        seeds = np.array([seed for _, seed in padded], np.uint32)
        values = {
            name: np.array([setting[name] for setting, _ in padded], jnp.result_type(float))
            for name in traced
        }
        leaves, structure = jax.tree.flatten(jax.device_get(program(seeds, values)))
        yield [jax.tree.unflatten(structure, (x[i] for x in leaves)) for i in range(len(group))]


def train(
    grid: Grid,
    seeds: list[int],
    devices: Sequence[Any] | None,
    max_bytes: int | None,
    progress: Callable[[int, int], None] | None,
) -> list[Outcome]:
    """Every member's outcome, on the host: setting by setting, and within each seed by seed."""
    devices = hardware.local() if devices is None else devices
    if not isinstance(devices, Sequence) or not devices:
        raise TypeError(f"devices must be a list like jax.devices()[:2], not {devices!r:.60}")
    max_bytes = max_bytes or int(_SHARE_OF_MEMORY * hardware.memory_bytes(devices[0]))
    programs, total = grid.programs(), len(grid.settings) * len(seeds)
    # All are built first, so that a bad combination is refused before any time is spent.
    algos = [grid.build(grid.settings[indices[0]]) for indices, _ in programs]
    outcomes: dict[int, Outcome] = {}
    for (indices, traced), algo in zip(programs, algos, strict=True):
        numbers = iter(i * len(seeds) + j for i in indices for j in range(len(seeds)))
        members = [(grid.settings[i], seed) for i in indices for seed in seeds]
        fitting = max(max_bytes // _member_bytes(algo, grid.preset.updates), 1)
        usable = devices[:fitting] if hardware.sharing_one_memory(devices) > 1 else devices
        each = fitting // hardware.sharing_one_memory(usable)
        used, width = layout(len(members), len(usable), each)
        for group in _train_program(grid, members, traced, devices[:used], width):
            outcomes.update((next(numbers), outcome) for outcome in group)
            if progress:
                progress(len(outcomes), total)
    return [outcomes[number] for number in range(total)]
