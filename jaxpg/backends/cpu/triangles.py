"""Cholesky factors and triangular solves of small matrices, which rigid-body physics needs."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from jaxpg.backends.cpu.arrays import FEW, Array, Stored, flat_index, innermost, places
from jaxpg.backends.cpu.vectors import Vector, where
from jaxpg.backends.lanes.operations import UnsupportedError


def _rows(matrix: Array) -> range:
    if matrix.shape[-1] > FEW:  # every step is written out
        raise UnsupportedError(f"a triangular matrix of {matrix.shape[-1]} rows")
    return range(matrix.shape[-1])


def _cholesky(x: Array) -> Array:
    """As in JAX, a matrix that is not positive definite gives NaN throughout."""
    code, rows = x.code, _rows(x)
    with code.inside(x.scope):
        result = Stored(code, x, x.varies)
        for batch in places(code, x.shape[:-2], unroll=1):
            factor = dict.fromkeys(itertools.product(rows, rows), code.constant(0, x.dtype))
            for i in rows:
                for j in range(i + 1):
                    rest = x[*batch, i, j]
                    for k in range(j):
                        rest = rest - factor[i, k] * factor[j, k]
                    factor[i, j] = rest.intrinsic("sqrt") if i == j else rest / factor[j, j]
            exists = factor[rows[-1], rows[-1]] > 0  # any earlier failure makes this one NaN
            for place, entry in factor.items():
                result.write(flat_index((*batch, *place), x.shape), where(exists, entry, math.nan))
    return result


def _solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    # To solve from the right is to solve from the left, with all three matrices transposed.
    a_order, b_order = (1 if left_side != transpose_a else -1), (1 if left_side else -1)
    code, rows = a.code, _rows(a.kept())[:: a_order if lower else -a_order]
    columns = b.shape[-1 if left_side else -2]
    with code.inside(innermost(a, b)):
        result = Stored(code, b, a.varies or b.varies)
        for *batch, column in places(code, (*b.shape[:-2], columns), unroll=1):
            solved: dict[int, Vector] = {}
            for i in rows:
                rest = b[place := (*batch, *(i, column)[::b_order])]
                for k, known in solved.items():
                    rest = rest - a[*batch, *(i, k)[::a_order]] * known
                solved[i] = rest if unit_diagonal else rest / a[*batch, i, i]
                result.write(flat_index(place, b.shape), solved[i])
    return result


RULES: dict[str, Callable[..., Any]] = {"cholesky": _cholesky, "triangular_solve": _solve}
