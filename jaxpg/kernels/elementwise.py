"""The elementwise operations that kernels are known to compute as XLA does. No other is tried."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxpg.compute import program


class UnsupportedError(Exception):
    """Names something that a kernel cannot do."""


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


def where(condition: Array, yes: Array, no: Array) -> Array:
    if jnp.result_type(yes) == jnp.int32:  # Mosaic's own select can make these unsigned
        return no + (yes - no) * jnp.asarray(condition, jnp.int32)
    return jnp.where(condition, yes, no)


def _select(which: Array, chosen: Array, *others: Array) -> Array:
    for number, case in enumerate(others, 1):
        chosen = where(which if which.dtype == bool else which >= number, case, chosen)
    return chosen


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    return x != 0 if new_dtype == jnp.bool_ and x.dtype != bool else x.astype(new_dtype)


_NUMBERS = "abs add eq ge gt le lt max min mul ne neg square sub"
# By the kind of the last operand: float, integer or boolean.
NATIVE = {
    "f": f"{_NUMBERS} atan2 cos div erf exp log round rsqrt sign sin sqrt tanh".split(),
    "i": f"{_NUMBERS} and not or xor".split(),
    "b": ["and", "eq", "ne", "not", "or", "xor"],
}
# Mosaic GPU lacks these, or some of their cases.
REWRITTEN: dict[str, tuple[str, Callable[..., Array]]] = {
    "ceil": ("f", lambda x: -_floor(-x)),
    "clamp": ("fi", lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "convert_element_type": ("fib", _convert),
    "floor": ("f", _floor),
    "integer_pow": ("fi", _power),
    "logistic": ("f", lambda x, **_: 1 / (1 + jnp.exp(-x))),
    "rem": ("f", _remainder),
    "select_n": ("fib", _select),
}


def operation(equation: core.JaxprEqn) -> Callable[..., Array]:
    """What the equation does to one cell of each operand."""
    name = equation.primitive.name
    last: Any = equation.invars[-1].aval if equation.invars else None
    kind = last.dtype.kind if last else "f"
    kinds, rewritten = REWRITTEN.get(name, ("", None))
    if name not in NATIVE[kind] and kind not in kinds:
        raise UnsupportedError(f"the operation {name}" + (f" on {last.dtype}" if last else ""))

    def apply(*cells: Any) -> Array:
        operands = list(jnp.broadcast_arrays(*cells))
        if rewritten:
            return rewritten(*operands, **equation.params)
        return program.bind(equation, operands)[0]

    return apply
