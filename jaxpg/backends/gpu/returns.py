"""The return recursion in one launch: each thread walks one environment's steps backwards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxpg.backends import reference
from jaxpg.backends.gpu import tiles
from jaxpg.backends.gpu.launch import Kernel
from jaxpg.backends.gpu.tiles import THREADS, Tile, padded
from jaxpg.backends.interface import Backend
from jaxpg.backends.lanes.program import differentiable_as

_LOADS_IN_FLIGHT = 20
NARROW_BATCH = THREADS // 2  # up to here, narrower blocks pad it less


def _sums(terms: Array, discount: Array) -> Array:
    (steps, num_envs), per_step = terms.shape, discount.ndim > 0
    rows = THREADS if num_envs > NARROW_BATCH else 16
    tile, size = Tile.of_rows(rows), _LOADS_IN_FLIGHT // (1 + per_step)

    def body(block: Array, operands: Any, results: Any) -> None:
        (terms_ref, discount_ref, *_), mine = operands, pl.ds(block * rows, rows)
        constant = None if per_step else discount_ref[0]

        def load(time: Any) -> tuple[Array, Any]:
            term = tile.load_rows(terms_ref.at[time, mine])
            return term, tile.load_rows(discount_ref.at[time, mine]) if per_step else constant

        def walk(end: Any, count: int, later: Array) -> Array:
            times = [end - 1 - i for i in range(count)]
            for time, loaded in zip(times, list(map(load, times)), strict=True):
                later = reference.accumulate(later, *loaded)
                tile.store_rows(results[0].at[time, mine], later)
            return later

        later = tile.as_rows(jnp.float32(0))
        if steps >= size:
            later = lax.fori_loop(
                0, steps // size, lambda i, x: walk(steps - i * size, size, x), later
            )
        walk(steps % size, steps % size, later)

    # XLA would copy terms that a caller is yet to add up. This is the same sum, made to come first.
    first = [terms.sum()[None]] if terms.size >= tiles.LARGE_TRAJECTORY and not per_step else []
    terms, discount = padded(terms, rows), padded(discount, rows) if per_step else discount[None]
    result = jax.ShapeDtypeStruct(terms.shape, terms.dtype)
    in_place = {0: 0} if rows == THREADS else {}  # where no other thread still has to read it
    kernel = Kernel("returns", body, terms.shape[1] // rows, [result], overwrites=in_place)
    return kernel(terms, discount, *first)[0][:, :num_envs]


def discounted_sums(fallback: Backend, terms: Array, discount: Array) -> Array:
    is_batch = terms.ndim == 2 and terms.size and terms.dtype == jnp.float32
    if not (is_batch and discount.shape in ((), terms.shape)):
        return fallback.discounted_sums(terms, discount)
    return differentiable_as(fallback.discounted_sums, _sums)(terms, discount)
