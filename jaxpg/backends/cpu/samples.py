"""Kernels over a time-by-environment batch: a function mapped over its samples, or summed.

How the batch is cut into shards depends on its size alone. Each shard has sums of its own, which
are added in order, so the number of threads changes no result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.cpu import arrays, sums
from jaxpg.backends.cpu.kernel import Kernel
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.tiles import tiles_in_mask
from jaxpg.backends.cpu.traced import Traced, trace, with_axes, without_axes
from jaxpg.backends.interface import Mask
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.xla import tiles as on_xla
from jaxpg.backends.xla.tuning import CPU

_MOST_SHARDS = 256
_HEAVY = 2**20  # entries that are computed for one sample


def one_sample(samples: PyTree, mask: Mask | None) -> tuple[PyTree, tuple[int, ...]]:
    """Its shapes, and the batch's."""
    batch = jnp.shape(jax.tree.leaves(samples)[0])[:2]
    if len(batch) < 2 or not math.prod(batch) or (mask is not None and mask.shape != batch):
        raise UnsupportedError(f"a batch of {batch}, which is empty or does not match its mask")
    return without_axes(samples, *batch), batch


def shards_for(count: int) -> int:
    """More keep more cores busy, but each has sums to clear and to add."""
    return min(2 ** int(math.log2(max(count / 32, 1)) / 2), _MOST_SHARDS)


def _lanes_and_shards(machine: Machine, traced: Traced, count: int) -> tuple[int, int]:
    if traced.program.work() > _HEAVY:
        # Wider tiles would outgrow the cache, or be too few to share.
        lanes = 2 * machine.register_lanes
        return lanes, max(shards_for(count), min(count // lanes, 2))
    widths = [machine.register_lanes * n for n in (1, 2, 4) if n <= machine.widest_tile]
    # Each tile costs about as much as three more samples would.
    return min(widths, key=lambda width: -(-count // width) * (width + 3)), shards_for(count)


def mapped(
    machine: Machine, function: Callable[[PyTree], Array], samples: PyTree, mask: Mask | None
) -> Array:
    """`function(sample)` at each step, and zero outside `mask`."""
    one, batch = one_sample(samples, mask)
    traced, shared = trace(function, one)
    lanes, shards = _lanes_and_shards(machine, traced, count := math.prod(batch))
    kernel = Kernel(machine, lanes, (shared, samples, mask), with_axes(traced.result, *batch))
    code, (pointers, columns, flags) = kernel.work, kernel.operands()
    constants, results = kernel.in_memory(pointers, shared), kernel.results(code)
    for tile in tiles_in_mask(code, flags, count, kernel.shard, shards):
        values = traced.in_code(code, constants, jax.tree.map(tile.load, columns, one))
        jax.tree.map(tile.store, results, values)

    def plain(shared: list[Array], samples: PyTree, mask: Mask | None) -> Array:
        function = partial(traced.in_jax, shared)
        if mask is None:
            return reference.map_steps(function, samples)
        return on_xla.map_steps(CPU, function, samples, mask)

    values = kernel.run(plain, shards)
    return values if mask is None else jnp.where(mask, values, 0.0)


def summed(
    machine: Machine,
    function: Callable[[PyTree, Array], PyTree],
    samples: PyTree,
    mask: Mask | None,
) -> PyTree:
    """The sum of `function(sample, counts)` inside `mask`. Unless it `counts`, that is zero."""
    one, batch = one_sample(samples, mask)
    traced, shared = trace(function, one, jax.ShapeDtypeStruct((), bool))
    lanes, shards = _lanes_and_shards(machine, traced, count := math.prod(batch))
    kernel = Kernel(machine, lanes, (shared, samples, mask), traced.result)
    code, (pointers, columns, flags) = kernel.work, kernel.operands()
    constants = kernel.in_memory(pointers, shared)
    for tile in tiles_in_mask(code, flags, count, kernel.shard, shards):
        sample = jax.tree.map(tile.load, columns, one)
        counts = arrays.scalar(code.lane_numbers() < tile.count)
        terms = jax.tree.leaves(traced.in_code(code, constants, sample, counts))
        totals = sums.added_up(code, terms)
    results = jax.tree.leaves(kernel.results(kernel.finish))
    shard_bytes = sums.over_shards(terms, totals, shards, kernel.finish, results)

    def plain(shared: list[Array], samples: PyTree, mask: Mask | None) -> PyTree:
        def of_tile(*tile: Any) -> PyTree:
            terms = jax.vmap(partial(traced.in_jax, shared))(*tile)
            return jax.tree.map(lambda x: x.sum(0), terms)

        return on_xla.sum_steps(CPU, of_tile, traced.result, samples, mask)

    return kernel.run(plain, shards, shard_bytes)
