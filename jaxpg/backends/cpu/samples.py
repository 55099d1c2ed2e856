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

from jaxpg.backends.cpu import arrays, sums
from jaxpg.backends.cpu.kernel import Kernel, Traced, with_axes, without_axes
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.tiles import tiles_in_mask
from jaxpg.backends.interface import Mask
from jaxpg.backends.xla import tiles as on_xla
from jaxpg.backends.xla.tuning import CPU

_MOST_SHARDS = 256


def _batch_shape(samples: PyTree) -> tuple[int, ...]:
    return jax.tree.leaves(samples)[0].shape[:2]


def _plan(machine: Machine, samples: PyTree) -> tuple[int, int, int]:
    """The numbers of samples, lanes and shards. More shards keep more cores busy, at a cost each."""
    count = math.prod(_batch_shape(samples))
    widths = [machine.register_lanes * n for n in (1, 2, 4) if n <= machine.widest_tile]
    # Each tile costs about as much as three more samples would.
    lanes = min(widths, key=lambda width: -(-count // width) * (width + 3))
    shards = 2 ** int(math.log2(max(count / 32, 1)) / 2)
    return count, lanes, min(shards, _MOST_SHARDS)


def mapped(
    machine: Machine, function: Callable[[PyTree], Array], samples: PyTree, mask: Mask | None
) -> Array:
    """`function(sample)` at each step, and zero outside `mask`."""
    one, (count, lanes, shards) = without_axes(samples, 2), _plan(machine, samples)
    traced = Traced(function, one)
    result = with_axes(traced.result, *_batch_shape(samples))
    kernel = Kernel(machine, lanes, (traced.shared, samples, mask), result)
    code, (shared, columns, flags) = kernel.work, kernel.operands()
    shared, results = kernel.in_memory(shared, traced.shared), kernel.results(code)
    for tile in tiles_in_mask(code, flags, count, kernel.shard, shards):
        values = traced.in_code(code, shared, jax.tree.map(tile.load, columns, one))
        jax.tree.map(tile.store, results, values)

    def plain(shared: list[Array], samples: PyTree, mask: Mask | None) -> Array:
        function = partial(traced.in_jax, shared)
        if mask is None:
            return jax.vmap(jax.vmap(function))(samples)
        return on_xla.map_steps(CPU, function, samples, mask)

    values = kernel.run(plain, shards)
    return values if mask is None else jnp.where(mask, values, 0.0)


def summed(
    machine: Machine, function: Callable[[PyTree, Array], PyTree], samples: PyTree, mask: Mask | None
) -> PyTree:
    """The sum of `function(sample, counts)` inside `mask`. It must give zeros unless it `counts`."""
    one, (count, lanes, shards) = without_axes(samples, 2), _plan(machine, samples)
    traced = Traced(function, one, jax.ShapeDtypeStruct((), bool))
    kernel = Kernel(machine, lanes, (traced.shared, samples, mask), traced.result)
    code, (shared, columns, flags) = kernel.work, kernel.operands()
    shared = kernel.in_memory(shared, traced.shared)
    for tile in tiles_in_mask(code, flags, count, kernel.shard, shards):
        sample = jax.tree.map(tile.load, columns, one)
        terms = traced.in_code(code, shared, sample, arrays.scalar(code.lane_numbers() < tile.count))
        totals = sums.added_up(code, jax.tree.leaves(terms))
    results = jax.tree.leaves(kernel.results(kernel.finish))
    sizes = [x.size for x in jax.tree.leaves(terms)]
    shard_bytes = sums.over_shards(totals, shards, kernel.finish, results, sizes)

    def plain(shared: list[Array], samples: PyTree, mask: Mask | None) -> PyTree:
        def of_tile(*tile: Any) -> PyTree:
            terms = jax.vmap(partial(traced.in_jax, shared))(*tile)
            return jax.tree.map(lambda x: x.sum(0), terms)

        return on_xla.sum_steps(CPU, of_tile, traced.result, samples, mask)

    return kernel.run(plain, shards, shard_bytes)
