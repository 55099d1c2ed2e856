"""Sequences with memory, one in each lane.

JAX differentiates one step. A tile goes forward through time, and writes what that derivative
needs to a tape. It then goes backward along the tape, and adds up the gradient.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.cpu import arrays, sums
from jaxpg.backends.cpu.arrays import Stored, word_for
from jaxpg.backends.cpu.code import Code
from jaxpg.backends.cpu.kernel import Kernel
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.samples import one_sample, shards_for
from jaxpg.backends.cpu.steps import Loop, at_time, lanes_for, stepped
from jaxpg.backends.cpu.tiles import tiles_in_mask
from jaxpg.backends.cpu.traced import Traced, check_carry, trace, without_axes
from jaxpg.backends.cpu.vectors import FLOAT, LONG, Index
from jaxpg.backends.interface import Mask, SequenceObjective, Step
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.xla import sequences as on_xla
from jaxpg.backends.xla.tiles import column_ends
from jaxpg.backends.xla.tuning import CPU
from jaxpg.sizes import one_of, size_in_bytes

# Up to so many bytes, a tape holds all that is needed. A longer one holds each step's inputs, and
# the step is done again on the way back.
_WAYS_TO_KEEP = (lambda step: step, 2**24), (partial(jax.checkpoint, prevent_cse=False), 2**29)


def map_sequences(
    machine: Machine, step: Step, memory: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    _, (steps, _) = one_sample(samples, mask)
    lengths = None
    if mask is not None:
        step, lengths = reference.skipping_padding(step, samples, mask), column_ends(mask)
        samples = samples, mask

    def advance(carry: tuple[PyTree, Any], time: Array, sample: PyTree) -> Any:
        (memory, outputs), length = step(carry[0], sample), carry[1]
        return (memory, length), outputs, length is None or time + 1 < length

    loop = Loop(lambda carry: carry, advance, lambda carry: carry[0])
    return stepped(machine, loop, (memory, lengths), steps, samples)


class _Tape:
    """Arrays like these, for each step. Those that are the same at all steps are not copied."""

    def __init__(self, code: Code, steps: int, kept: list[arrays.Array]) -> None:
        self._code, self._kept = code, kept
        self._memory = {
            x: code.allocate(
                word_for(x.dtype, True), (steps * x.size + 1) * code.lanes, is_tape=True
            )
            for x in dict.fromkeys(kept)
            if x.scope is not code.top
        }

    def _rows(self, time: Index) -> dict[arrays.Array, Stored]:
        code, places = self._code, self._memory.items()
        return {x: Stored(code, x, True, row.at(time, x.size * code.lanes)) for x, row in places}

    def write(self, time: Index) -> None:
        for x, row in self._rows(time).items():
            row.assign(x)

    def read(self, time: Index) -> list[arrays.Array]:
        return list(map(self._rows(time).get, self._kept, self._kept))


def _forward(
    objective: Traced, keep: Any, fixed: Any, memory: PyTree, sample: Any, counts: Array
) -> tuple[PyTree, PyTree, Any]:
    """The next memory, the extras, and JAX's function back from the derivative by that memory."""
    shared, params, stand_in = fixed

    def step(params: PyTree, memory: PyTree) -> Any:
        own = partial(objective.in_jax, shared, params)
        if sample[1] is None:
            memory, results = own(memory, sample[0])
        else:
            memory, results = reference.step_if_inside(own, stand_in, memory, sample)
        value, extras = jax.tree.map(lambda x: jnp.where(counts, x, 0).sum(), results)
        return (memory, value.astype(FLOAT)), extras

    (memory, _), pull_back, extras = jax.vjp(keep(step), params, memory, has_aux=True)
    return memory, extras, pull_back


def _both_ways(
    objective: Traced, fixed: Any, memory: PyTree, sample: Any, taped: int
) -> tuple[Traced, Traced, Any]:
    """A step forward, a step back, and what they share. The tape holds `taped` steps in all."""
    flag = jax.ShapeDtypeStruct((), bool)
    for keep, most_bytes in _WAYS_TO_KEEP:
        ahead, for_ahead = trace(partial(_forward, objective, keep), fixed, memory, sample, flag)
        if taped * (size_in_bytes(ahead.result[2]) - size_in_bytes(fixed[1])) <= most_bytes:
            check_carry(memory, ahead.result[0])
            back, for_back = trace(lambda f, x: f((x, jnp.float32(1))), ahead.result[2], memory)
            return ahead, back, (for_ahead, for_back)
    raise UnsupportedError("sequences too long for a kernel")


def sequence_gradient(
    machine: Machine,
    objective: SequenceObjective,
    params: PyTree,
    memory: PyTree,
    samples: PyTree,
    mask: Mask | None,
) -> tuple[PyTree, PyTree]:
    one, (steps, envs) = one_sample((samples, mask), mask)
    like = without_axes(memory, envs)
    if any(x.dtype != FLOAT for x in jax.tree.leaves(like)):
        raise UnsupportedError("a memory that is not all of float32")
    traced, shared = trace(objective, params, like, one[0])
    fixed = shared, params, None if mask is None else reference.real_step(samples, mask)
    lanes = max(lanes_for(machine, envs), machine.register_lanes)
    ahead, back, constants = _both_ways(traced, fixed, like, one, steps * lanes)

    lengths, tiles = None if mask is None else column_ends(mask), -(-envs // lanes)
    operands = (constants, fixed), memory, (samples, mask), lengths
    kernel = Kernel(machine, lanes, operands, (back.result[0], ahead.result[1]))
    code, (pointers, firsts, series, ends) = kernel.work, kernel.operands()
    (for_ahead, for_back), fixed = kernel.in_memory(pointers, operands[0])
    shards = min(tiles, shards_for(steps * envs))
    for tile in tiles_in_mask(code, None, envs, kernel.shard, shards):
        counts = arrays.scalar(code.lane_numbers() < tile.count)
        length: Index = steps
        if lengths is not None:
            length = tile.load(ends, one_of(lengths, 1))[()].across_lanes("smax").astype(LONG)
        carry = jax.tree.leaves(jax.tree.map(tile.load, firsts, like))
        for time in code.range(length, unroll=0, runs=steps):
            sample = jax.tree.map(tile.load, at_time(series, one, time, envs), one)
            now = fixed, [x.view() for x in carry], sample, counts
            later, extras, kept = map(jax.tree.leaves, ahead.in_code(code, for_ahead, *now))
            (tape := _Tape(code, steps, kept)).write(time)
            of_extras = sums.added_up(code, extras)
            arrays.overwrite(carry, later)
        for x in carry:  # from here on, it is the derivative by the memory
            x.memory.clear(x.size * lanes)
        for count in code.range(length, unroll=0, runs=steps):
            given = tape.read(length - 1 - count), [x.view() for x in carry]
            terms, earlier = map(jax.tree.leaves, back.in_code(code, for_back, *given))
            totals = sums.added_up(code, terms) + of_extras
            arrays.overwrite(carry, earlier)
    results = jax.tree.leaves(kernel.results(kernel.finish))
    shard_bytes = sums.over_shards(terms + extras, totals, shards, kernel.finish, results)

    def plain(unchanging: Any, memory: PyTree, batch: Any, _: Any) -> tuple[PyTree, PyTree]:
        shared, params, _ = unchanging[1]
        return on_xla.sequence_gradient(CPU, partial(traced.in_jax, shared), params, memory, *batch)

    return kernel.run(plain, shards, shard_bytes)
