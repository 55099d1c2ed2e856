"""Small helpers for measuring, splitting and indexing batches of arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def even_split(total: int, most: int) -> tuple[int, int]:
    """The fewest equal parts of at most `most` that cover `total`, as (count, size)."""
    count = -(-total // max(most, 1))
    return count, -(-total // count)


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def take(arrays: PyTree, index: Array) -> PyTree:
    """Each array's rows at `index`, without the checks that plain indexing pays for."""
    unchecked: Any = {"mode": "clip", "wrap_negative_indices": False}
    return jax.tree.map(lambda x: jnp.asarray(x).at[index].get(**unchecked), arrays)
