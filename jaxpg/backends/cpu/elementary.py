"""Elementary functions of float32 vectors, each within a few units in the last place of JAX's.

Subnormal numbers count as zero, as they do in XLA, on whose threads this runs.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxpg.backends.cpu.vectors import FLOAT, INT, UINT, Vector, clip, fma, where

# Adding this rounds a float below 2**22 to a whole number, which the low bits then hold.
_ROUNDER = 1.5 * 2**23
_PI = Fraction("3.14159265358979323846264338328")
_LARGEST_NEAR_ANGLE = 1e5
# Eigen's rational function and Giles's polynomials, which XLA uses too. The highest power is first.
_TANH_ABOVE = (
    *(-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08),
    *(1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03),
)
_TANH_BELOW = 1.19825839466702e-06, 1.18534705686654e-04, 2.268434632439e-03, 4.89352518554385e-03
_TANH_IS_ONE = 7.99881172180175781
_ERF_INV_MIDDLE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04),
    *(-1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941),
)
_ERF_INV_TAILS = (
    *(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03),
    *(-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682),
)


def _polynomial(x: Vector, coefficients: Sequence[Any]) -> Vector:
    return functools.reduce(lambda total, term: fma(x, total, term), coefficients)


def _less_multiple(x: Vector, count: Vector, constant: float | Fraction, pieces: int) -> Vector:
    """`x - count * constant`, with the constant to more digits than a float has."""
    for _ in range(pieces):
        piece = float(np.float32(float(constant)))
        x, constant = fma(count, -piece, x), constant - Fraction(piece)
    return x


def _unless_hard(easy: Vector, is_hard: Vector, name: str, *operands: Vector) -> Vector:
    """`easy`, with the C library's answer in the lanes that it does not cover."""
    code = easy.code
    result = code.variable(easy)
    with code.when(is_hard.across_lanes("or"), rarely=True):
        result.set(where(is_hard, from_library(name, *operands), easy))
    return result.get()


def from_library(name: str, first: Vector, *others: Vector) -> Vector:
    """The C library's function, called lane by lane."""
    code, operands = first.code, first.alike(*others)
    lanes = operands[0].lanes
    places = [code.on_stack(x.type).to(FLOAT) for x in operands]
    for place, operand in zip(places, operands, strict=True):
        place.store(operand)
    for lane in code.range(lanes):
        scalars = [place.at(lane).load() for place in places]
        places[0].at(lane).store(code.call(f"@{name}f", FLOAT, 1, *scalars))
    return places[0].load(lanes)


def _exponential_parts(x: Vector) -> tuple[Vector, Vector, Vector]:
    """`exp(x)` as `(1 + rest) * a * b`. One power of two alone could not reach both ends."""
    x = clip(x, -104.0, 89.0)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    small = _less_multiple(x, rounded - _ROUNDER, math.log(2), 2)
    series = _polynomial(small, [1 / math.factorial(power) for power in range(7, 1, -1)])
    power = rounded.bits_as(INT) << 16 >> 16
    a, b = (((half + 127) << 23).bits_as(FLOAT) for half in (power >> 1, power - (power >> 1)))
    return fma(small * small, series, small), a, b


def exp(x: Vector) -> Vector:
    rest, a, b = _exponential_parts(x)
    return fma(rest, a, a) * b


def expm1(x: Vector) -> Vector:
    rest, a, b = _exponential_parts(x)
    near = fma(rest, a * b, fma(a, b, -1.0))
    return where(abs(x) < 2.0**-25, x, where(x > 20.0, exp(x), near))


def logistic(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def log(x: Vector) -> Vector:
    bits = x.bits_as(INT)
    power = bits - int(np.float32(math.sqrt(0.5)).view(INT)) >> 23
    near_one = (bits - (power << 23)).bits_as(FLOAT)
    ratio = (near_one - 1) / (near_one + 1)  # the logarithm is twice its inverse tanh
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (9, 7, 5, 3, 1)])
    ordinary = _less_multiple(series, -power.astype(FLOAT), math.log(2), 1)
    special = where(x == 0, x.like(-math.inf), where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), ordinary, special)


def log1p(x: Vector) -> Vector:
    """The factor undoes the rounding of `1 + x`."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Vector) -> Vector:
    limited = clip(x, -_TANH_IS_ONE, _TANH_IS_ONE)
    square = limited * limited
    ratio = limited * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return where(square < 0.0004**2, x, ratio)


def erf_inv(x: Vector) -> Vector:
    depth = -log1p(x * -x)
    middle = _polynomial(depth - 2.5, _ERF_INV_MIDDLE)
    tails = _polynomial(depth.intrinsic("sqrt") - 3, _ERF_INV_TAILS)
    return x * where(abs(x) == 1, math.inf, where(depth < 5, middle, tails))


def _sine(name: str, x: Vector, half_turns_ahead: float) -> Vector:
    rounded = fma(x, 1 / math.pi, half_turns_ahead) + _ROUNDER
    small = _less_multiple(x, rounded - _ROUNDER - half_turns_ahead, _PI, 3)
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(13, 1, -2)]
    square = small * small
    value = fma(small * square, _polynomial(square, terms), small)
    signed = (value.bits_as(UINT) ^ rounded.bits_as(UINT) << 31).bits_as(FLOAT)
    return _unless_hard(signed, abs(x) > _LARGEST_NEAR_ANGLE, name, x)


def sin(x: Vector) -> Vector:
    return where(x == 0, x, _sine("sin", x, 0.0))


def cos(x: Vector) -> Vector:
    return _sine("cos", x, 0.5)


def remainder(x: Vector, y: Vector) -> Vector:
    """Exact, and with the sign of `x`."""
    size, step = abs(x), abs(y)
    count = (size / step).intrinsic("floor")
    count = where(fma(count, -step, size) < 0, count - 1, count)  # the quotient was rounded up
    easy = fma(count, -step, size).intrinsic("copysign", x)
    is_easy = (count < 2.0**23) & (step > 1e-30) & (step < math.inf)  # and no rest is subnormal
    return _unless_hard(easy, ~is_easy, "fmod", x, y)
