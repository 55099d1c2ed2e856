"""Trains the members of a sweep under `vmap`, in groups that fit memory, on every device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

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


class Store(Protocol):
    """Keeps the outcomes of groups of members, stacked."""

    def finished(self, numbers: Collection[int]) -> list[list[int]]:
        """The groups that it has of these members."""

    def read(self, group: list[int], like: Any) -> Any: ...

    def write(self, group: list[int], outcome: Any) -> None: ...


class Cohort(NamedTuple):
    """Members that share a program."""

    numbers: list[int]
    traced: list[str]  # the names in which their settings differ
    devices: Sequence[Any]
    width: int  # how many train at once on each device


def _outcome(algo: Algorithm, seed: Array, updates: int, episodes: int) -> Outcome:
    key = jax.random.key(seed)
    state, metrics = algo.train(algo.init(key), updates)
    # Every setting meets the same fresh episodes for a seed, which sharpens comparisons.
    returns = algo.evaluate(state, jax.random.fold_in(key, 2**32 - 1), episodes)
    return Outcome(state, metrics, returns.mean())


def layout(members: int, devices: int, max_members: int) -> tuple[int, int]:
    """How many devices to use, and how many members each takes at a time: at most `max_members`."""
    _, group = even_split(members, devices * max(max_members, 1))
    width = -(-group // devices)
    return -(-group // width), width


def cohorts(
    grid: Grid, devices: Sequence[Any] | None, max_bytes: int | None, is_stored: bool = False
) -> list[Cohort]:
    """Builds every algorithm, so that a bad combination is refused before any time is spent.

    If groups are to be stored, they are kept short, since a crash loses the one in progress.
    """
    devices = hardware.local() if devices is None else devices
    if not isinstance(devices, Sequence) or not devices:
        raise TypeError(f"devices must be a list like jax.devices()[:2], not {devices!r:.60}")
    max_bytes = max_bytes or int(_SHARE_OF_MEMORY * hardware.memory_bytes(devices[0]))
    found, seeds, result_bytes = [], len(grid.seeds), 0
    for indices, traced in grid.programs():
        numbers = [index * seeds + place for index in indices for place in range(seeds)]
        setting = grid.settings[indices[0]]
        algo, updates = grid.build(setting), grid.preset(setting).updates
        state_bytes = size_in_bytes(jax.eval_shape(algo.init, jax.random.key(0)))
        kept_bytes = state_bytes + 4 * len(Metrics._fields) * updates
        result_bytes += len(numbers) * kept_bytes
        # An update also holds the new state and the gradient.
        fitting = max(max_bytes // (algo.batch_bytes + 2 * state_bytes + kept_bytes), 1)
        if is_stored:
            busy = hardware.members_to_keep_busy(devices[0], updates * algo.batch_steps)
            fitting = min(fitting, busy)
        usable = devices[:fitting] if hardware.sharing_one_memory(devices) > 1 else devices
        each = fitting // hardware.sharing_one_memory(usable)
        used, width = layout(len(numbers), len(usable), each)
        found.append(Cohort(numbers, traced, devices[:used], width))
    if result_bytes > (room := hardware.host_memory_bytes() // 2):
        raise ValueError(
            f"this sweep's states and metrics would take {result_bytes / 1e9:.3g} GB, and the "
            f"limit is half of the memory, {room / 1e9:.3g} GB: split it"
        )
    return found


def _groups(grid: Grid, cohort: Cohort, store: Store | None) -> Iterator[tuple[list[int], Outcome]]:
    """Members' numbers, and their outcomes stacked: those that are stored, and then the rest."""
    shared = grid.member(cohort.numbers[0])[0]
    preset, size = grid.preset(shared), len(cohort.devices) * cohort.width

    def member(seed: Array, values: Setting) -> Outcome:
        with jax.default_device(cohort.devices[0]):  # for which its back end is chosen
            algo = grid.build(shared | values)
        return _outcome(algo, seed, preset.updates, preset.episodes)

    def inputs(group: list[int]) -> tuple[np.ndarray, Setting]:
        padded = group + group[-1:] * (size - len(group))  # so that one compilation serves all
        settings, seeds = zip(*map(grid.member, padded), strict=True)
        values = {name: [setting[name] for setting in settings] for name in cohort.traced}
        dtype = jnp.result_type(float)
        return np.array(seeds, np.uint32), {name: np.array(x, dtype) for name, x in values.items()}

    # Each device runs its own loops, and never waits for another's long episodes.
    mesh, split = Mesh(cohort.devices, ("members",)), PartitionSpec("members")
    program = jax.jit(
        jax.shard_map(jax.vmap(member), mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    )
    done: set[int] = set()
    if store and (finished := store.finished(cohort.numbers)):
        stacked = program.eval_shape(*inputs(cohort.numbers[:1]))
        for group in finished:
            done.update(group)
            yield group, jax.device_get(store.read(group, stacked))
    waiting = [number for number in cohort.numbers if number not in done]
    for first in range(0, len(waiting), size):
        group = waiting[first : first + size]
        outcome = jax.device_get(program(*inputs(group)))
        if store:
            store.write(group, outcome)
        yield group, outcome


def train(
    grid: Grid,
    cohorts: list[Cohort],
    progress: Callable[[int, int], None] | None,
    store: Store | None = None,
) -> list[Outcome]:
    """Every member's outcome, on the host."""
    outcomes: dict[int, Outcome] = {}
    for cohort in cohorts:
        for group, stacked in _groups(grid, cohort, store):
            leaves, structure = jax.tree.flatten(stacked)
            for place, number in enumerate(group):
                outcomes[number] = jax.tree.unflatten(structure, (x[place] for x in leaves))
            if progress:
                progress(len(outcomes), len(grid))
    return [outcomes[number] for number in range(len(grid))]
