"""Writes an update's many small results in one launch, where XLA would take one for each."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, PyTree

from jaxpg.backends.gpu.launch import Kernel
from jaxpg.backends.gpu.tiles import THREADS, Tile
from jaxpg.backends.lanes.program import differentiable_as
from jaxpg.backends.lanes.words import as_words, from_words

_MOST_WORDS, _MOST_ARRAYS = 2**14, 48


def _load_piece(block: Array, source: Any, start: int, target: Any) -> Callable[[], None]:
    """Loads a block's piece of one array, and returns its store. Later blocks repeat the last."""
    width = min(THREADS, pl.next_power_of_2(target.size + 1) // 2)
    if width < 8:  # narrower than any tile
        words = [source[start + place] for place in range(target.size)]

        def store_each() -> None:
            for place, word in enumerate(words):
                target[place] = from_words(word, target.dtype)

        return store_each
    tile, first = Tile.of_rows(width), jnp.minimum(block * width, target.size - width)
    piece = from_words(tile.load_rows(source.at[pl.ds(start + first, width)]), target.dtype)
    return lambda: tile.store_rows(target.at[pl.ds(first, width)], piece)


def _copied(*arrays: Array) -> list[Array]:
    """XLA computes them all as one concatenation, which the kernel takes apart."""
    sizes = [x.size for x in arrays]

    def body(block: Array, operands: Any, results: Any) -> None:
        pairs = zip(accumulate(sizes, initial=0), results, strict=False)
        # All loads come first, so that they wait for memory together.
        for store in [_load_piece(block, operands[0], *pair) for pair in pairs]:
            store()

    results = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in arrays]
    # A short array's pieces are a power of two wide, so it may take two.
    kernel = Kernel("delivery", body, max(2, pl.cdiv(max(sizes), THREADS)), results)
    found = kernel(jnp.concatenate([as_words(x).ravel() for x in arrays]))
    return [y.reshape(x.shape) for x, y in zip(arrays, found, strict=True)]


def _is_small(leaf: Any) -> bool:
    is_words = isinstance(leaf, Array) and leaf.dtype in (jnp.float32, jnp.int32, jnp.uint32)
    return is_words and not jax.typeof(leaf).weak_type and 0 < leaf.size <= _MOST_WORDS


def run_update(update: Callable[[], PyTree], num_envs: int) -> PyTree:
    leaves, structure = jax.tree.flatten(update())
    if small := [i for i, leaf in enumerate(leaves) if _is_small(leaf)][:_MOST_ARRAYS]:
        copies = differentiable_as(lambda *xs: list(xs), _copied)(*(leaves[i] for i in small))
        for place, copy in zip(small, copies, strict=True):
            leaves[place] = copy
    return jax.tree.unflatten(structure, leaves)
