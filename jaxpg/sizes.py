"""Small helpers for measuring, splitting and indexing batches of arrays."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

_MOST_CONCATENATED = 2**16  # entries. On a CPU, XLA joins longer arrays many times too slowly


def even_split(total: int, most: int) -> tuple[int, int]:
    """The fewest equal parts of at most `most` that cover `total`, as (count, size)."""
    count = -(-total // max(most, 1))
    return count, -(-total // count)


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def one_of(batch: PyTree, axes: int) -> PyTree:
    """The shapes and dtypes of one member of a batch that has this many leading axes."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[axes:], jnp.result_type(x)), batch
    )


def repeated(one: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), one)


def as_vector(tree: PyTree) -> Array:
    """All the entries, in the order of `ravel_pytree`."""
    parts = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    *starts, size = itertools.accumulate((part.size for part in parts), initial=0)
    if size <= _MOST_CONCATENATED:
        return jnp.concatenate(parts)
    vector = jnp.zeros(size, jnp.result_type(*parts))
    for start, part in zip(starts, parts, strict=True):
        vector = lax.dynamic_update_slice(vector, part.astype(vector.dtype), (start,))
    return vector


def take(arrays: PyTree, index: Array, axis: int = 0) -> PyTree:
    """Each array at `index` along an axis, without the checks that plain indexing pays for."""
    unchecked: Any = {"mode": "clip", "wrap_negative_indices": False}
    place = *[slice(None)] * axis, index
    return jax.tree.map(lambda x: jnp.asarray(x).at[place].get(**unchecked), arrays)
