"""Reductions and lookups on a small array, as slices and elementwise operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.backends.lanes.program import Form, Operation, differentiable_as


def _entries(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _reduced_entries(operation: Operation, x: Array) -> list[Array]:
    entries = [x]
    for axis in sorted(operation.params["axes"], reverse=True):
        entries = [part for entry in entries for part in _entries(entry, axis)]
    return entries


def _reduction(combine: Callable[[Array, Array], Array]) -> Form:
    return lambda operation, x: functools.reduce(combine, _reduced_entries(operation, x))


def _extreme(combine: Callable[[Array, Array], Array], reduce: Callable[..., Array]) -> Form:
    """A chain of pairs would share a derivative unevenly among ties, so `reduce` gives that."""
    chain = differentiable_as(
        lambda *entries: reduce(jnp.stack(entries), 0),
        lambda *entries: functools.reduce(combine, entries),
    )
    return lambda operation, x: chain(*_reduced_entries(operation, x))


def _argmax(operation: Operation, x: Array) -> Array:
    best, *others = _entries(x, *operation.params["axes"])
    index = jnp.zeros(best.shape, operation.params["index_dtype"])
    for place, entry in enumerate(others, 1):
        better = ~(entry <= best) & (best == best)  # the first NaN wins, as in JAX
        best, index = jnp.where(better, entry, best), jnp.where(better, place, index)
    return index


def _dynamic_slice(operation: Operation, x: Array, *starts: Any) -> Array:
    for axis, (start, size) in enumerate(zip(starts, operation.params["slice_sizes"], strict=True)):
        chosen = lax.slice_in_dim(x, 0, size, axis=axis)
        for offset in range(1, x.shape[axis] - size + 1):
            window = lax.slice_in_dim(x, offset, offset + size, axis=axis)
            chosen = jnp.where(start >= offset, window, chosen)
        x = chosen
    return x


FORMS: dict[str, Form] = {
    "argmax": _argmax,
    "dynamic_slice": _dynamic_slice,
    "reduce_and": _reduction(lax.bitwise_and),
    "reduce_max": _extreme(lax.max, jnp.max),
    "reduce_min": _extreme(lax.min, jnp.min),
    "reduce_or": _reduction(lax.bitwise_or),
    "reduce_prod": _reduction(lax.mul),
    "reduce_sum": _reduction(lax.add),
}
