"""The return recursion in one launch: each thread walks one episode backwards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxpg.backends import reference
from jaxpg.backends.gpu.launch import THREADS, Tile, launch, padded
from jaxpg.backends.interface import Backend
from jaxpg.backends.lanes.program import differentiable_as

_LOADS_IN_FLIGHT = 25


def _sums(terms: Array, discount: Array) -> Array:
    steps, num_envs = terms.shape
    split = 1 if num_envs > THREADS // 2 else 8  # narrower blocks pad a small batch less
    tile = Tile(THREADS // split, split * 4, split)
    width = tile.shape[0]

    def returns_kernel(terms_ref: Any, discount_ref: Any, result_refs: Any) -> None:
        mine, discount = pl.ds(lax.axis_index("block") * width, width), discount_ref[0]

        def walk(end: Any, count: int, later: Array) -> Array:
            times = [end - 1 - i for i in range(count)]
            loaded = [tile.load_rows(terms_ref.at[time, mine]) for time in times]
            for time, term in zip(times, loaded, strict=True):
                result_refs[0][time, mine] = later = reference.accumulate(later, term, discount)
            return later

        size = _LOADS_IN_FLIGHT
        later = tile.as_rows(jnp.float32(0))
        if steps >= size:
            later = lax.fori_loop(
                0, steps // size, lambda i, x: walk(steps - i * size, size, x), later
            )
        walk(steps % size, steps % size, later)

    terms = padded(terms, width)
    result = jax.ShapeDtypeStruct(terms.shape, terms.dtype)
    grid = {"block": terms.shape[1] // width}
    return launch(returns_kernel, (terms, discount[None]), [result], grid)[0][:, :num_envs]


def discounted_sums(fallback: Backend, terms: Array, discount: Array) -> Array:
    if discount.ndim:
        return fallback.discounted_sums(terms, discount)
    return differentiable_as(fallback.discounted_sums, _sums)(terms, discount)
