"""JAX's elementwise operations, on vectors. Each takes the operation's parameters as keywords."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxpg.backends.cpu import elementary
from jaxpg.backends.cpu.vectors import BOOL, FLOAT, INT, Vector, fma, maximum, minimum, where

_OPERATORS = "abs add eq ge gt le lt mul ne neg sub xor"
_ELEMENTARY = "cos erf_inv exp expm1 log log1p logistic sin tanh"
_FROM_THE_LIBRARY = "acos asin atan atan2 cbrt pow tan"


def _as_kind(x: Vector, kind: str) -> Vector:
    return x.astype(np.dtype(f"{kind}{x.dtype.itemsize}"))


def larger(a: Vector, b: Vector) -> Vector:
    if a.dtype == FLOAT and b.known is not None and b.known >= 0 and not np.signbit(b.known):
        return maximum(b, a) + 0.0  # for a ReLU; the sum turns minus zero into zero
    return a.intrinsic("maximum", b) if a.dtype == FLOAT else maximum(a, b)


def smaller(a: Vector, b: Vector) -> Vector:
    return a.intrinsic("minimum", b) if a.dtype == FLOAT else minimum(a, b)


def in_total_order(x: Vector) -> Vector:
    """Integers that compare as the floats do, with a place for each zero and each NaN."""
    if x.dtype != FLOAT:
        return x
    bits = x.bits_as(INT)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _safe_divisor(a: Vector, b: Vector) -> Vector:
    """The processor would stop at these two, where XLA gives an answer."""
    overflows = a.dtype.kind == "i" and (a == np.iinfo(a.dtype).min) & (b == -1)
    return where((b == 0) | overflows, 1, b)


def _divide(a: Vector, b: Vector) -> Vector:
    if a.dtype != FLOAT:
        return where(b == 0, -1, a / _safe_divisor(a, b))
    if b.known is not None and 1e-30 < abs(b.known) < 1e30:
        return a * (1 / np.float32(b.known))  # as XLA does
    return a / b


def _remainder(a: Vector, b: Vector) -> Vector:
    if a.dtype == FLOAT:
        return elementary.remainder(a, b)
    return where(b == 0, a, a % _safe_divisor(a, b))


def _integer_power(x: Vector, y: int) -> Vector:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else x.like(1)
    root = _integer_power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _select(which: Vector, first: Vector, *others: Vector) -> Vector:
    for place, case in enumerate(others, 1):
        first = where(which if which.dtype == BOOL else which >= place, case, first)
    return first


def _sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, x))


def _round(x: Vector, rounding_method: Any) -> Vector:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return x.intrinsic("roundeven" if to_even else "round")


def _shift(shift: Callable[..., Vector], x: Vector, count: Vector) -> Vector:
    """LLVM leaves a shift by the whole width undefined."""
    count = _as_kind(count, "u")
    return where(count < 8 * x.dtype.itemsize, shift(_as_kind(x, "u"), count), 0).astype(x.dtype)


def _shift_with_sign(x: Vector, count: Vector) -> Vector:
    count = minimum(_as_kind(count, "u"), 8 * x.dtype.itemsize - 1)
    return (_as_kind(x, "i") >> count).astype(x.dtype)


def _library(name: str, *operands: Vector) -> Vector:
    return elementary.from_library(name, *(x.astype(FLOAT) for x in operands))


def _intrinsic(name: str) -> Callable[[Vector], Vector]:
    return lambda x: x.intrinsic(name)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
    **{name: _intrinsic(name) for name in ("ceil", "floor", "sqrt")},
    **{name: functools.partial(_library, name) for name in _FROM_THE_LIBRARY.split()},
    "add_any": operator.add,
    "and": operator.and_,
    "bitcast_convert_type": lambda x, new_dtype: x.bits_as(new_dtype),
    "clamp": lambda least, x, most: smaller(larger(x, least), most),
    "convert_element_type": lambda x, new_dtype: x.astype(new_dtype),
    "div": _divide,
    "exp2": lambda x: elementary.exp(x * math.log(2)),
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < math.inf,
    "le_to": lambda a, b: in_total_order(a) <= in_total_order(b),
    "lt_to": lambda a, b: in_total_order(a) < in_total_order(b),
    "max": larger,
    "min": smaller,
    "not": operator.invert,
    "one_minus_square": lambda x: fma(-x, x, 1.0),
    "or": operator.or_,
    "rem": _remainder,
    "round": _round,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "select_n": _select,
    "shift_left": functools.partial(_shift, operator.lshift),
    "shift_right_arithmetic": _shift_with_sign,
    "shift_right_logical": functools.partial(_shift, operator.rshift),
    "sign": _sign,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
}
# The parameters that they take. The others do not change a value.
PARAMETERS = "new_dtype", "rounding_method", "y"
# Those that take one instruction or so, and are cheaper to do again than to store.
CHEAP = {*_OPERATORS.split(), "add_any", "and", "max", "min", "not", "or", "select_n", "square"}
CHEAP |= {"bitcast_convert_type", "convert_element_type", "one_minus_square", "stop_gradient"}
