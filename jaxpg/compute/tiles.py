"""Sums and maps over a time-by-environment batch, one cache-sized tile at a time.

Hidden activations then exist for one tile only, and tiles that hold only padding are skipped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxpg.compute import batching, hardware, native

Mask = Bool[Array, "time env"]

_FEWEST_ROWS = 20


def take(arrays: PyTree, index: Array) -> PyTree:
    """Each array's rows at `index`, without the checks that plain indexing pays for."""
    return jax.tree.map(lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), arrays)


def _fold(
    absorb: Callable[[Any, PyTree, Array, Array], Any],
    initial: Any,
    samples: PyTree,
    mask: Mask,
    tile: int,
) -> Any:
    """Fold `absorb(total, tile_of_samples, valid, flat_index)` over the tiles that `mask` meets."""
    steps, envs = mask.shape
    row_tiles, rows = hardware.even_split(steps, max(_FEWEST_ROWS, tile // 2 // envs))
    column_tiles, columns = hardware.even_split(envs, tile // rows)

    def fold() -> Any:
        # Sorted by length, long episodes share tiles, and so does the padding of short ones.
        ends = jnp.where(mask, jnp.arange(1.0, steps + 1)[:, None], 0).max(0).astype(jnp.int32)
        order = jnp.argsort(-ends) if column_tiles > 1 else jnp.arange(envs)
        tile_ends = jnp.pad(ends[order], (0, column_tiles * columns - envs))
        tile_ends = tile_ends.reshape(column_tiles, columns).max(1)
        # Padding is never read: it may hold NaN, which a weight of zero would not cancel.
        longest = ends.argmax()
        stand_in = jnp.maximum(ends[longest] - 1, 0) * envs + longest
        flat, flat_mask = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (samples, mask))

        def pick(row: Array, column: Array) -> tuple[PyTree, Array, Array]:
            time = row * rows + jnp.arange(rows)[:, None]
            rank = column * columns + jnp.arange(columns)
            index = (time * envs + take(order, rank)).ravel()
            valid = ((time < steps) & (rank < envs)).ravel() & take(flat_mask, index)
            index = jnp.where(valid, index, stand_in)
            return take(flat, index), valid, index

        def visit(total: Any, row: Array, column: Array) -> Any:
            return absorb(total, *native.in_one_call(lambda: pick(row, column)))

        # A scan of conditionals, unlike a while loop, can be differentiated in reverse.
        def maybe_visit(total: Any, number: Array) -> tuple[Any, None]:
            row, column = jnp.divmod(number, column_tiles)
            is_live = batching.in_any_member(row * rows < tile_ends[column])
            return lax.cond(is_live, visit, lambda total, *_: total, total, row, column), None

        return lax.scan(maybe_visit, initial, jnp.arange(row_tiles * column_tiles))[0]

    return batching.in_groups(fold, 1 if hardware.on_cpu() else tile // (rows * columns))


def sum_steps(
    function: Callable[[PyTree, Bool[Array, " sample"]], Any],
    like: PyTree,
    samples: PyTree,
    mask: Mask | None,
    tile: int,
) -> Any:
    """Add up `function(some_samples, valid)`, a pytree shaped `like`, over the whole batch.

    `function` must ignore samples that are not `valid`. They are copies of valid ones.
    """
    steps, envs = jax.tree.leaves(samples)[0].shape[:2]
    if mask is None and steps * envs <= tile:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)
        everything = jnp.ones(steps * envs, bool)
        return batching.in_groups(lambda: function(flat, everything), tile // (steps * envs))

    def absorb(total: Any, picked: PyTree, valid: Array, _: Array) -> Any:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, function(picked, valid))

    mask = jnp.ones((steps, envs), bool) if mask is None else mask
    return _fold(absorb, jax.tree.map(jnp.zeros_like, like), samples, mask, tile)


def map_steps(function: Callable[[PyTree], Array], samples: PyTree, mask: Mask) -> Array:
    """The scalar `function(sample)` at every step inside `mask`, and zero elsewhere."""

    def absorb(total: Array, picked: PyTree, valid: Array, index: Array) -> Array:
        values = jax.vmap(function)(picked).astype(total.dtype)
        return total.at[jnp.where(valid, index, mask.size)].set(values, mode="drop")

    flat = _fold(absorb, jnp.zeros(mask.size), samples, mask, hardware.tuning().tile)
    return flat.reshape(mask.shape)
