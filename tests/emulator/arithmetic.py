"""MLIR's operations on values alone. Each value is a (thread, entry) array."""

import numpy as np
from scipy import special


def _unsigned(x):
    return x.astype(np.uint8) if x.dtype == bool else x.view(f"u{x.itemsize}")


def _signed(x):
    return -x.astype(np.int8) if x.dtype == bool else x


def _as(view, function):
    return lambda *xs: function(*map(view, xs))


def _truncated(x, y):
    return (x - np.fmod(x, y)) // y


_ORDERS = [np.less, np.less_equal, np.greater, np.greater_equal]
# By the numbers of their predicates. Floats' are false for NaN, apart from "unordered or unequal".
INTEGER_COMPARISONS = [np.equal, np.not_equal]
INTEGER_COMPARISONS += [_as(view, order) for view in (_signed, _unsigned) for order in _ORDERS]
FLOAT_COMPARISONS = {1: np.equal, 13: np.not_equal} | dict(zip((4, 5, 2, 3), _ORDERS, strict=True))

_NAMES = {
    "addi addf add": np.add,
    "subi subf": np.subtract,
    "muli mulf mul": np.multiply,
    "divf": np.divide,
    "divsi": _truncated,
    "remsi": np.fmod,
    "divui": _as(_unsigned, np.floor_divide),
    "remui": _as(_unsigned, np.remainder),
    "negf": np.negative,
    "absi absf": np.abs,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrui": _as(_unsigned, np.right_shift),
    "minsi minimumf": np.minimum,
    "maxsi maximumf": np.maximum,
    "minui": _as(_unsigned, np.minimum),
    "maxui": _as(_unsigned, np.maximum),
    "select": np.where,
    "index_cast extsi sitofp": _signed,
    "index_castui extui uitofp": _unsigned,
    "fptosi": np.trunc,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan2": np.arctan2,
    "erf": special.erf,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "roundeven": np.round,
    "round": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "copysign": np.copysign,
}
ELEMENTWISE = {name: function for names, function in _NAMES.items() for name in names.split()}
INSTRUCTIONS = {"max.NaN.f32": np.maximum, "min.NaN.f32": np.minimum, "abs.f32": np.abs}
