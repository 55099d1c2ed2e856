"""Operations that combine the entries along an axis: sums, searches and sorts."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxpg.backends.cpu import elementwise, layouts
from jaxpg.backends.cpu.arrays import FEW, Array, Like, Place, Stored, flat_index, innermost, places
from jaxpg.backends.cpu.layouts import replaced
from jaxpg.backends.cpu.vectors import FLOAT, INT, Vector, where
from jaxpg.backends.lanes.operations import UnsupportedError

_MOST_SORTED = 128  # every pair is compared

Combine = Callable[[Vector, Vector], Vector]


def _in_lanes(x: Array, entry: Vector) -> Vector:
    return entry.widened(x.code.lanes if x.varies else 1)


def _reduce(combine: Combine, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    x = layouts.transposed(x, [*others, *axes])
    like, count = Like(x.shape[: len(others)], x.dtype), math.prod(x.shape[len(others) :])
    x = layouts.reshaped(x, (*like.shape, count))

    def recipe(place: Place) -> Vector:
        if count <= FEW:
            return functools.reduce(combine, (x[*place, index] for index in range(count)))
        total = x.code.variable(_in_lanes(x, x[*place, 0]))
        step = Vector.add_in_any_order if combine is operator.add and not x.varies else combine
        for index in x.code.range(count - 1):
            total.set(step(total.get(), x[*place, index + 1]))
        return total.get()

    return Array(x.code, like, recipe, [x], count).kept(FEW)


def _search(beats: Combine, x: Array, *, axes: Sequence[int], index_dtype: np.dtype) -> Array:
    code, (axis,) = x.code, axes

    def recipe(place: Place) -> Vector:
        def entry(index: Any) -> Vector:
            return x[*place[:axis], index, *place[axis:]]

        best, found = (code.variable(_in_lanes(x, first)) for first in (entry(0), code.constant(0)))
        for index in code.range(x.shape[axis] - 1, FEW):
            new, old = entry(index + 1), best.get()
            better = beats(new, old) | ((new != new) & (old == old))  # the first NaN wins
            best.set(where(better, new, old))
            found.set(where(better, index + 1, found.get()))
        return found.get().astype(index_dtype)

    like = Like(replaced(x.shape, axis), index_dtype)
    return Array(code, like, recipe, [x], x.shape[axis]).kept()


def _running(combine: Combine, x: Array, *, axis: int, reverse: bool) -> Array:
    code, length = x.code, x.shape[axis]
    with code.inside(x.scope):
        result = Stored(code, x, x.varies)
        for line in places(code, replaced(x.shape, axis, 1)):
            place = replaced(line, axis, length - 1 if reverse else 0)
            total = code.variable(_in_lanes(x, x[place]))
            result.write(flat_index(place, x.shape), total.get())
            for index in code.range(length - 1):
                place = replaced(line, axis, length - 2 - index if reverse else index + 1)
                total.set(combine(total.get(), x[place]))
                result.write(flat_index(place, x.shape), total.get())
    return result


def _sort_key(x: Vector) -> Vector:
    """The zeros are equal, and NaN comes last."""
    if x.dtype == FLOAT:
        x = where(x == 0, 0.0, where(x != x, math.nan, x))
    return elementwise.in_total_order(x)


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Each entry goes to its rank, which is the number of those that belong before it."""
    code, shape, varies = arrays[0].code, arrays[0].shape, any(x.kept().varies for x in arrays)
    if shape[dimension] > _MOST_SORTED:
        raise UnsupportedError(f"a sort of {shape[dimension]} entries")
    with code.inside(innermost(*arrays)):
        results = [Stored(code, x, varies) for x in arrays]
        for place in places(code, shape, unroll=1):
            rank = code.variable(code.constant(0).widened(results[0].lanes))
            for index in code.range(shape[dimension]):
                before = index < place[dimension]
                for x in reversed(arrays[:num_keys]):
                    a, b = _sort_key(x[replaced(place, dimension, index)]), _sort_key(x[place])
                    before = (a < b) | ((a == b) & before)
                rank.set(rank.get() + before.astype(INT))
            for x, result in zip(arrays, results, strict=True):
                result.write(flat_index(replaced(place, dimension, rank.get()), shape), x[place])
    return list(results)


_COMBINE: dict[str, Combine] = {
    "max": elementwise.larger,
    "min": elementwise.smaller,
    "prod": operator.mul,
    "sum": operator.add,
}
RULES: dict[str, Callable[..., Any]] = {
    **{f"cum{name}": partial(_running, combine) for name, combine in _COMBINE.items()},
    **{f"reduce_{name}": partial(_reduce, combine) for name, combine in _COMBINE.items()},
    "argmax": partial(_search, operator.gt),
    "argmin": partial(_search, operator.lt),
    "reduce_and": partial(_reduce, operator.and_),
    "reduce_or": partial(_reduce, operator.or_),
    "sort": _sort,
}
