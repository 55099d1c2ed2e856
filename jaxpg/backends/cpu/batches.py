"""The three kinds of kernel: a function mapped over samples, summed over them, or stepped in time.

How the work is cut into shards depends on its size alone. Each shard has sums of its own, which are
added in order, so the number of threads changes no result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.cpu import arrays, sums
from jaxpg.backends.cpu.code import CACHE_LINE, Code, Pointer
from jaxpg.backends.cpu.kernel import Kernel, Traced, without_axes
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.tiles import Tile, tiles_in_mask
from jaxpg.backends.cpu.vectors import INT, minimum
import os
_MOST_SHARDS = 256
_FLAG, _TIME = jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), jnp.int32)


def _count(samples: PyTree, axis: int = 0) -> int:
    return jax.tree.leaves(samples)[0].shape[axis]


def _with_axes(tree: PyTree, *sizes: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape, x.dtype), tree)


def _shards(samples: int) -> int:
    """Each costs about as much as a few samples, and more can keep more cores evenly busy."""
    return min(2 ** max(int(math.log2(samples / 32) / 2), 0), _MOST_SHARDS)


def mapped(machine: Machine, function: Callable[[PyTree], Array], samples: PyTree, mask: Any) -> Array:
    """A number for each sample. Outside `mask`, if there is one, the result holds anything."""
    count, one = _count(samples), without_axes(samples, 1)
    traced, shards = Traced(function, one), _shards(count)
    lanes = 2 * machine.register_lanes
    kernel = Kernel(machine, lanes, (traced.shared, samples, mask), _with_axes(traced.result, count))
    code, (shared, columns, flags) = kernel.work, kernel.operands()
    shared, results = kernel.same_in_every_lane(shared, traced.shared), kernel.results(code)
    for tile, _ in tiles_in_mask(code, flags, count, kernel.shard, shards):
        values = traced.in_code(code, shared, jax.tree.map(tile.load, columns, one))
        jax.tree.map(tile.store, results, values)

    def plain(shared: list[Array], samples: PyTree, mask: Any) -> Array:
        return jax.vmap(partial(traced.in_jax, shared))(samples)

    return kernel.run(plain, shards)


def summed(
    machine: Machine, traced: Traced, samples: PyTree, mask: Any, plain: Callable[..., PyTree]
) -> PyTree:
    """The sum of `traced(sample, counts)` inside `mask`. It must give zeros unless it `counts`."""
    count, one = _count(samples), without_axes(samples, 1)
    shards, lanes = _shards(count), int(os.environ.get("GL", 2)) * machine.register_lanes
    kernel = Kernel(machine, lanes, (traced.shared, samples, mask), traced.result)
    code, (shared, columns, flags) = kernel.work, kernel.operands()
    shared = kernel.same_in_every_lane(shared, traced.shared)
    for tile, counts in tiles_in_mask(code, flags, count, kernel.shard, shards):
        sample = jax.tree.map(tile.load, columns, one)
        terms = jax.tree.leaves(traced.in_code(code, shared, sample, arrays.scalar(counts)))
        totals = [sums.added_up(x) if x.varies else None for x in terms]

    shard_bytes, results = 0, jax.tree.leaves(kernel.results(kernel.finish))
    starts = []
    for x, total in zip(terms, totals, strict=True):
        starts.append(shard_bytes)
        if total:
            total.write(Pointer(code, "%sums").at(shard_bytes).to(x.dtype))
            shard_bytes += -(-x.size * x.dtype.itemsize // CACHE_LINE) * CACHE_LINE
    for x, total, start, result in zip(terms, totals, starts, results, strict=True):
        if total:
            _add_shards(kernel.finish, Pointer(kernel.finish, "%sums").at(start), shards, shard_bytes, result, x.size)
        else:
            result.clear(x.size)
    return kernel.run(plain, shards, shard_bytes)


def _add_shards(code: Code, first: Pointer, shards: int, stride: int, result: Pointer, size: int) -> None:
    width = min(4 * code.machine.register_lanes, size)
    for block in code.range(-(-size // width)):
        start = minimum(block * width, size - width)
        total = code.variable(code.constant(0, result.dtype).widened(width))
        for shard in code.range(shards):
            total.set(total.get() + first.at(shard, stride).to(result.dtype).at(start).load(width))
        result.at(start).store(total.get())


def stepped(
    machine: Machine,
    start: Callable[[PyTree], PyTree],
    step: Callable[[PyTree, Array, PyTree], tuple[PyTree, PyTree, Array]],
    finish: Callable[[PyTree], PyTree],
    first: PyTree,
    steps: int | None,
    *,
    inputs: PyTree = None,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """For each sample, a loop from `start(first)`: `finish` of its last carry, and its records.

    `step(carry, time, input)` gives the next carry, a record, and whether there is more to do. Once
    there is not, further records must be zeros, and further steps change nothing that is kept.
    Without a number of `steps`, there are no records or inputs.
    """
    count, one, one_input = _count(first), without_axes(first, 1), without_axes(inputs, 2)
    begin = Traced(start, one)
    advance, end = Traced(step, without_axes(begin.result, 0), _TIME, one_input), Traced(finish, begin.result)
    record, functions = advance.result[1], (begin, advance, end)
    lanes = machine.register_lanes * (1 if count <= 2 * machine.register_lanes else int(os.environ.get("RL", 2)))
    results = _with_axes(end.result, count), _with_axes(record, steps or 0, count)
    kernel = Kernel(machine, lanes, ([x.shared for x in functions], first, inputs), results)
    code, (shared, firsts, series) = kernel.work, kernel.operands()
    shared = list(map(kernel.same_in_every_lane, shared, (x.shared for x in functions)))
    lasts, records = kernel.results(code)

    tile = Tile.of_range(code, kernel.shard * lanes, count)
    carry = begin.in_code(code, shared[0], jax.tree.map(tile.load, firsts, one))
    carry, done = [x.copied(varies=True) for x in jax.tree.leaves(carry)], code.variable(0)

    def at_time(pointers: PyTree, likes: PyTree, number: Any) -> PyTree:
        time = steps - 1 - number if reverse else number
        return jax.tree.map(lambda x, like: x.at(time, count * like.size), pointers, likes)

    with code.loop(runs=steps or 100) as leave_unless:
        done.set((number := done.get()) + 1)
        given = jax.tree.map(tile.load, at_time(series, one_input, number), one_input)
        now = [x.view() for x in carry], arrays.scalar(number.astype(INT))
        later, recorded, goes_on = advance.in_code(code, shared[1], *now, given)
        jax.tree.map(tile.store, at_time(records, record, number), recorded)
        goes_on = goes_on[()].across_lanes("or")
        arrays.overwrite(carry, jax.tree.leaves(later))
        leave_unless(goes_on & (number + 1 < steps) if steps else goes_on)
    if steps:
        playing, own = minimum(count - kernel.shard * lanes, lanes), done.get()
        for number in code.range(steps - own):
            for x, like in zip(*map(jax.tree.leaves, (at_time(records, record, own + number), record)), strict=True):
                x.at(kernel.shard * lanes, like.size).clear(playing * like.size)
    jax.tree.map(tile.store, lasts, end.in_code(code, shared[2], [x.view() for x in carry]))

    def plain(shared: list[list[Array]], first: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        def one_step(state: Any, given: PyTree) -> tuple[Any, PyTree]:
            carry, recorded, goes_on = advance.in_jax(shared[1], *state[:2], given)
            return (carry, state[1] + 1, jnp.asarray(goes_on)), recorded

        def of_one(first: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            state, recorded = (begin.in_jax(shared[0], first), jnp.int32(0), jnp.array(True)), None
            if steps:
                state, recorded = lax.scan(one_step, state, inputs, steps, reverse)
            else:
                state = lax.while_loop(lambda x: x[2], lambda x: one_step(x, None)[0], state)
            return end.in_jax(shared[2], state[0]), recorded

        return jax.vmap(of_one, (0, 1), (0, 1))(first, inputs)

    return kernel.run(plain, -(-count // lanes))
