"""Sums and maps over a time-by-environment batch, one cache-sized tile at a time.

Hidden activations then exist for one tile only, and tiles that hold only padding are skipped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxpg.backends.interface import Mask
from jaxpg.backends.xla import batching
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.sizes import even_split, take

_FEWEST_ROWS = 20


def column_ends(mask: Mask) -> Array:
    """For each environment, the step after its last one inside `mask`."""
    return jnp.where(mask, jnp.arange(1.0, len(mask) + 1)[:, None], 0).max(0).astype(jnp.int32)


def _fold(
    tuning: Tuning,
    absorb: Callable[[Any, PyTree, Array, Array], Any],
    initial: Any,
    samples: PyTree,
    mask: Mask | None,
) -> Any:
    """Fold `absorb(total, tile_of_samples, valid, flat_index)` over the tiles that `mask` meets."""
    (steps, envs), tile = jax.tree.leaves(samples)[0].shape[:2], tuning.tile
    row_tiles, rows = even_split(steps, max(_FEWEST_ROWS, tile // 2 // envs))
    column_tiles, columns = even_split(envs, tile // rows)

    def plan(mask: Mask) -> tuple[Array, Array, Array]:
        """The order of the environments, the step at which each column ends, and a valid step."""
        # Sorted by length, long episodes share tiles, and so does the padding of short ones.
        ends = column_ends(mask)
        order = jnp.argsort(-ends) if column_tiles > 1 else jnp.arange(envs)
        tile_ends = jnp.pad(ends[order], (0, column_tiles * columns - envs))
        longest = ends.argmax()
        valid = jnp.maximum(ends[longest] - 1, 0) * envs + longest
        return order, tile_ends.reshape(column_tiles, columns).max(1), valid

    def fold() -> Any:
        whole = jnp.arange(envs), jnp.full(column_tiles, steps), jnp.int32(0)
        # Padding is never read: it may hold NaN, which a weight of zero would not cancel.
        order, tile_ends, stand_in = whole if mask is None else plan(mask)
        flat, flat_mask = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (samples, mask))

        def pick(row: Array, column: Array) -> tuple[PyTree, Array, Array]:
            time = row * rows + jnp.arange(rows)[:, None]
            rank = column * columns + jnp.arange(columns)
            index = (time * envs + take(order, rank)).ravel()
            valid = ((time < steps) & (rank < envs)).ravel()
            if mask is not None:
                valid &= take(flat_mask, index)
            index = jnp.where(valid, index, stand_in)
            return take(flat, index), valid, index

        def visit(total: Any, row: Array, column: Array) -> Any:
            return absorb(total, *pick(row, column))

        # A scan of conditionals, unlike a while loop, can be differentiated in reverse.
        def maybe_visit(total: Any, number: Array) -> tuple[Any, None]:
            row, column = jnp.divmod(number, column_tiles)
            is_live = batching.in_any_member(row * rows < tile_ends[column])
            return lax.cond(is_live, visit, lambda total, *_: total, total, row, column), None

        return lax.scan(maybe_visit, initial, jnp.arange(row_tiles * column_tiles))[0]

    return batching.in_groups(fold, 1 if tuning.on_cpu else tile // (rows * columns))


def sum_steps(
    tuning: Tuning,
    function: Callable[[PyTree, Bool[Array, " sample"]], Any],
    like: PyTree,
    samples: PyTree,
    mask: Mask | None,
) -> Any:
    """Add up `function(some_samples, valid)`, a pytree shaped `like`, over the whole batch.

    `function` must ignore samples that are not `valid`. They are copies of valid ones.
    """
    (steps, envs), tile = jax.tree.leaves(samples)[0].shape[:2], tuning.tile
    if mask is None and steps * envs <= tile:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)
        everything = jnp.ones(steps * envs, bool)
        return batching.in_groups(lambda: function(flat, everything), tile // (steps * envs))

    def absorb(total: Any, picked: PyTree, valid: Array, _: Array) -> Any:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, function(picked, valid))

    return _fold(tuning, absorb, jax.tree.map(jnp.zeros_like, like), samples, mask)


def map_steps(
    tuning: Tuning, function: Callable[[PyTree], Array], samples: PyTree, mask: Mask
) -> Array:
    """The scalar `function(sample)` at every step inside `mask`, and zero elsewhere."""

    def absorb(total: Array, picked: PyTree, valid: Array, index: Array) -> Array:
        values = jax.vmap(function)(picked).astype(total.dtype)
        return total.at[jnp.where(valid, index, mask.size)].set(values, mode="drop")

    flat = _fold(tuning, absorb, jnp.zeros(mask.size), samples, mask)
    return flat.reshape(mask.shape)


def map_all_steps(function: Callable[[PyTree], Array], samples: PyTree, mask: Mask) -> Array:
    """The same for a batch so small that finding what to skip would take longer than the work."""
    first = jax.tree.map(lambda x: x[0, 0], samples)  # it stands in for the padding

    def at_step(sample: PyTree, is_inside: Array) -> Array:
        value = function(jax.tree.map(partial(jnp.where, is_inside), sample, first))
        return jnp.where(is_inside, value, 0.0)

    return jax.vmap(jax.vmap(at_step))(samples, mask)


def map_few_steps(function: Callable[[PyTree], Array], samples: PyTree, mask: Mask) -> Array:
    """The same for a mask that holds few steps: each pass of a loop takes one per environment."""
    times, envs = jnp.arange(len(mask))[:, None], jnp.arange(mask.shape[1])

    def look_up(carry: tuple[Array, Mask]) -> tuple[Array, Mask]:
        found, pending = carry
        time = pending.argmax(0)
        values = jax.vmap(function)(jax.tree.map(lambda x: x[time, envs], samples))
        now = pending & (times == time)
        return jnp.where(now, values.astype(found.dtype), found), pending & ~now

    start = jnp.zeros(mask.shape), mask
    return lax.while_loop(lambda carry: batching.in_any_member(carry[1].any()), look_up, start)[0]
