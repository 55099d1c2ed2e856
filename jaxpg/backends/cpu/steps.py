"""A kernel that steps each sample through time, a tile of them at once."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.cpu import arrays
from jaxpg.backends.cpu.kernel import Kernel
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.tiles import Tile
from jaxpg.backends.cpu.traced import check_carry, trace, with_axes, without_axes
from jaxpg.backends.cpu.vectors import INT, Index

_TYPICAL_STEPS = 100


class Loop(NamedTuple):
    """For one sample. `step(carry, number, input)` gives a carry, a record, and whether to go on.

    Once it says no, further records must be zeros, and further steps change nothing that is kept.
    """

    start: Callable[[PyTree], PyTree]
    step: Callable[[PyTree, Array, PyTree], tuple[PyTree, PyTree, Any]]
    finish: Callable[[PyTree], PyTree]


def lanes_for(machine: Machine, count: int) -> int:
    """Two registers hide each other's latency, but a small batch is better split in two."""
    register = machine.register_lanes
    if count > 2 * register:
        return 2 * register
    return next(lanes for lanes in (4, 8, register) if lanes >= min(count, register))


def _far_from_the_last(shard: Index, tiles: int) -> Index:
    """Neighbouring tiles write to the same cache lines, so they must not run at the same time."""
    stride = next(n for n in itertools.count(tiles * 3 // 8) if math.gcd(n, tiles) == 1)
    return shard * stride % tiles


def at_time(pointers: PyTree, likes: PyTree, time: Index, count: int) -> PyTree:
    """Where a row starts, in arrays of `count` samples like these at each time."""
    return jax.tree.map(lambda x, like: x.at(time, count * like.size), pointers, likes)


def stepped(
    machine: Machine,
    loop: Loop,
    first: PyTree,
    steps: int | None,
    inputs: PyTree = None,
    *,
    reverse: bool = False,
    constant: bool = False,
) -> tuple[PyTree, PyTree]:
    """For each sample, from `start(first)`: `finish` of its last carry, and its records.

    Without a number of `steps` there are no records or inputs. No derivative flows through a
    `constant`.
    """
    count = len(jax.tree.leaves(first)[0])
    one, one_input = without_axes(first, count), without_axes(inputs, steps or 0, count)
    begin, for_begin = trace(loop.start, one)
    time = jax.ShapeDtypeStruct((), jnp.int32)
    advance, for_advance = trace(loop.step, begin.result, time, one_input)
    end, for_end = trace(loop.finish, begin.result)
    check_carry(begin.result, advance.result[0])
    record, closed_over = advance.result[1], [for_begin, for_advance, for_end]
    operands = closed_over, first, inputs
    results = with_axes(end.result, count), with_axes(record, steps or 0, count)
    tiles = -(-count // (lanes := lanes_for(machine, count)))
    kernel = Kernel(machine, lanes, lax.stop_gradient(operands) if constant else operands, results)
    code, (shared, firsts, series) = kernel.work, kernel.operands()
    shared, (lasts, records) = kernel.in_memory(shared, closed_over), kernel.results(code)

    def at_step(pointers: PyTree, likes: PyTree, number: Index) -> PyTree:
        return at_time(pointers, likes, steps - 1 - number if steps and reverse else number, count)

    tile = Tile.of_range(code, _far_from_the_last(kernel.shard, tiles) * lanes, count)
    taken = code.variable(0)
    started = begin.in_code(code, shared[0], jax.tree.map(tile.load, firsts, one))
    carry = [x.copied(varies=True) for x in jax.tree.leaves(started)]
    with code.loop(runs=steps or _TYPICAL_STEPS) as leave_unless:
        taken.set((number := taken.get()) + 1)
        given = jax.tree.map(tile.load, at_step(series, one_input, number), one_input)
        now = [x.view() for x in carry], arrays.scalar(number.astype(INT))
        later, recorded, goes_on = advance.in_code(code, shared[1], *now, given)
        jax.tree.map(tile.store, at_step(records, record, number), recorded)
        any_goes_on = goes_on[()].across_lanes("or")
        arrays.overwrite(carry, jax.tree.leaves(later))
        leave_unless(any_goes_on & (number + 1 < steps) if steps else any_goes_on)
    played = taken.get()
    for number in code.range(steps - played) if steps else ():
        jax.tree.map(tile.clear, at_step(records, record, played + number), record)
    jax.tree.map(tile.store, lasts, end.in_code(code, shared[2], [x.view() for x in carry]))

    def plain(shared: list[list[Array]], first: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        def one_step(state: Any, given: PyTree) -> tuple[Any, PyTree]:
            carry, recorded, goes_on = advance.in_jax(shared[1], *state[:2], given)
            return (carry, state[1] + 1, goes_on), recorded

        def of_one(first: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            state, recorded = (begin.in_jax(shared[0], first), jnp.int32(0), True), None
            if steps:
                state, recorded = lax.scan(one_step, state, inputs, steps, reverse)
            else:
                state = lax.while_loop(lambda x: x[2], lambda x: one_step(x, None)[0], state)
            return end.in_jax(shared[2], state[0]), recorded

        return jax.vmap(of_one, (0, 1), (0, 1))(first, inputs)

    return kernel.run(plain, tiles)
