"""Elementwise operations in a kernel, with forms for those that Mosaic GPU lacks in some case."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.backends.lanes.program import Operation


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _remainder(x: Array, y: Array) -> Array:
    size, divisor = abs(x), abs(y)
    left = size - _floor(size / divisor) * divisor
    left = jnp.where(left < 0, left + divisor, left)  # the quotient was rounded up
    return jnp.where(x < 0, -left, left)


def _power(x: Array, *, y: int) -> Array:
    product = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return product if y >= 0 else 1 / product


def _where(condition: Array, yes: Array, no: Array) -> Array:
    if jnp.result_type(yes) == jnp.int32:  # Mosaic's own select can make these unsigned
        return no + (yes - no) * jnp.asarray(condition, jnp.int32)
    return jnp.where(condition, yes, no)


def _select(which: Array, chosen: Array, *others: Array) -> Array:
    for number, case in enumerate(others, 1):
        chosen = _where(which if which.dtype == bool else which >= number, case, chosen)
    return chosen


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    return x != 0 if new_dtype == jnp.bool_ and x.dtype != bool else x.astype(new_dtype)


FORMS: dict[str, Callable[..., Array]] = {
    "add_any": jnp.add,
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "convert_element_type": _convert,
    "floor": _floor,
    "integer_pow": _power,
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "not": lambda x: x ^ (True if x.dtype == bool else -1),  # Mosaic's own fails on a constant
    "rem": _remainder,
    "select_n": _select,
    "stop_gradient": lambda x: x,
}


def apply(operation: Operation, *cells: Any) -> Array:
    operands = jnp.broadcast_arrays(*cells)
    if operation.name in FORMS:
        return FORMS[operation.name](*operands, **operation.params)
    return operation.bind(operands)[0]
