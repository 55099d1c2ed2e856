"""Sines and cosines in a form that a CPU computes for a whole vector of environments at once.

XLA calls the C library for each one, which keeps all the arithmetic around it scalar too.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpg.backends.lanes.program import Form, Operation

# Pieces of 8 bits have exact products with any count below 2**16.
_PIECES = 201 * 2.0**-7, 253 * 2.0**-19, 170 * 2.0**-27
_QUARTER_TURN = *_PIECES, math.pi / 2 - sum(_PIECES)
_LARGEST_NEAR = 1e5
# The binary digits of 1 / (2 pi), from the 16th before the point.
_TURNS_PER_RADIAN = 0x000028BE, 0x60DB9391, 0x054A7F09, 0xD5F47D4D, 0x377036D8, 0xA5664F10
_QUARTER_TURNS_AHEAD = {"sin": 0, "cos": 1}


def _taylor(square: jax.Array, powers: range) -> jax.Array:
    """These terms of the series of the sine or cosine of x, over the lowest one's power of x."""
    terms: Any = [(-1) ** (power // 2) / math.factorial(power) for power in reversed(powers)]
    return functools.reduce(lambda total, term: total * square + term, terms)


def _near_quarter_turns(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest whole number of quarter turns, and the angle that is left (Cody and Waite)."""
    turns, rest = lax.round(angle * (2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN), angle
    for piece in _QUARTER_TURN:
        rest -= turns * piece
    return turns, rest


def _far_quarter_turns(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same, less whole turns, for a large angle (Payne and Hanek).

    The angle is an integer times a power of two. That power picks the digits of 1 / (2 pi) that
    matter, and their product with the integer, which wraps at 32 bits, is the share of a turn.
    """
    bits = lax.bitcast_convert_type(angle, jnp.uint32)
    integer, place = bits & 0x7FFFFF | 0x800000, (bits >> 23 & 0xFF) - 134
    words: list[Any] = list(np.array(_TURNS_PER_RADIAN, np.uint32))
    for skipped in 2, 1:
        later = place & 32 * skipped > 0
        words = [jnp.where(later, *pair) for pair in zip(words[skipped:], words, strict=False)]
    shift = place & 31
    high, low = (a << shift | b >> 1 >> 31 - shift for a, b in itertools.pairwise(words))
    carry = _to_float(integer) * _to_float(low >> 8) * 2.0**-24
    share = (integer * high).astype(jnp.int32) + carry.astype(jnp.int32)
    share = jnp.where(angle < 0, -share, share)
    return _to_float(share + 2**29 >> 30), _to_float(share << 2 >> 2) * (math.tau / 2**32)


def _to_float(word: jax.Array) -> jax.Array:
    return word.astype(jnp.int32).astype(jnp.float32)  # vector units convert only signed integers


def _sine(angle: jax.Array, quarter_turns_ahead: int) -> jax.Array:
    """Within 2e-7 for every angle."""
    is_far = (abs(angle) > _LARGEST_NEAR) & (abs(angle) < math.inf)
    forms = zip(_far_quarter_turns(angle), _near_quarter_turns(angle), strict=True)
    turns, rest = (jnp.where(is_far, far, near) for far, near in forms)
    square, quadrant = rest * rest, turns + quarter_turns_ahead
    quadrant -= 4 * jnp.floor(quadrant / 4)
    sine = rest + rest * square * _taylor(square, range(3, 11, 2))
    cosine = 1 + square * _taylor(square, range(2, 12, 2))
    value = jnp.where((quadrant == 1) | (quadrant == 3), cosine, sine)
    return jnp.where(quadrant >= 2, -value, value)


def _sine_form(operation: Operation, angle: Any) -> jax.Array | None:
    if operation.results[0].dtype != jnp.float32:
        return None
    return _sine(jnp.asarray(angle), _QUARTER_TURNS_AHEAD[operation.name])


FORMS: dict[str, Form] = dict.fromkeys(_QUARTER_TURNS_AHEAD, _sine_form)
