"""Operations that move entries to places that are known in advance. Most only change an index."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxpg.backends.cpu.arrays import (
    FEW,
    Array,
    Like,
    Place,
    Shape,
    Stored,
    flat_index,
    innermost,
    places,
)
from jaxpg.backends.cpu.vectors import Index, Vector, clip, where


def view(x: Array, shape: Shape, source: Callable[[Place], Sequence[Any]]) -> Array:
    """`source` gives, for each of its places, the one in `x`."""
    result = Array(x.code, Like(shape, x.dtype), lambda place: x[tuple(source(place))], [x])
    if result.size > x.size:
        x.kept()
        result.cost = 0
    return result


def row(x: Array, index: Index) -> Array:
    """At an index that was computed in the present scope."""
    result = view(x, x.shape[1:], lambda place: (index, *place))
    result.scope = x.code.scope
    return result


def replaced(place: Sequence[Any], axis: int, *indices: Any) -> Place:
    return *place[:axis], *indices, *place[axis + 1 :]


def reshaped(x: Array, shape: Shape) -> Array:
    if isinstance(x, Stored) and x.size > FEW:
        with x.code.inside(x.scope):
            return x.view(shape)
    if [n for n in shape if n > 1] == [n for n in x.shape if n > 1]:

        def source(place: Place) -> list[Any]:
            indices = (index for index, n in zip(place, shape, strict=True) if n > 1)
            return [next(indices) if n > 1 else 0 for n in x.shape]

        return view(x, shape, source)
    if x.size > FEW:
        return reshaped(x.stored(), shape)

    def unravelled(place: Place) -> list[Any]:
        strides = np.cumprod([1, *x.shape[:0:-1]])[::-1].tolist()
        flat = flat_index(place, shape)
        return [flat // stride % n for stride, n in zip(strides, x.shape, strict=True)]

    return view(x, shape, unravelled)


def transposed(x: Array, permutation: Sequence[int]) -> Array:
    shape, inverse = tuple(x.shape[axis] for axis in permutation), np.argsort(permutation)
    result = view(x, shape, lambda place: [place[axis] for axis in inverse])
    if x.factors:
        result.factors = x.factors[permutation[0]], x.factors[permutation[1]]
    return result


def _reshape(x: Array, *, new_sizes: Shape, dimensions: Any, **_: Any) -> Array:
    return reshaped(x if dimensions is None else transposed(x, dimensions), tuple(new_sizes))


def _squeeze(x: Array, *, dimensions: Sequence[int]) -> Array:
    return reshaped(x, tuple(n for axis, n in enumerate(x.shape) if axis not in dimensions))


def _broadcast(x: Array, *, shape: Shape, broadcast_dimensions: Any, **_: Any) -> Array:
    if math.prod(shape) == x.size and list(broadcast_dimensions) == sorted(broadcast_dimensions):
        return reshaped(x, tuple(shape))
    return view(x, shape, lambda place: [place[axis] for axis in broadcast_dimensions])


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    runs = list(map(range, start_indices, limit_indices, strides or [1] * len(x.shape)))

    if tuple(map(len, runs)) == x.shape:
        return x

    def source(place: Place) -> list[Any]:
        return [index * run.step + run.start for index, run in zip(place, runs, strict=True)]

    return view(x, tuple(map(len, runs)), source)


def _reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    def source(place: Place) -> list[Any]:
        return [x.shape[a] - 1 - i if a in dimensions else i for a, i in enumerate(place)]

    return view(x, x.shape, source)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    shape = tuple(n * times for n, times in zip(x.shape, reps, strict=True))
    return view(x, shape, lambda place: [i % n for i, n in zip(place, x.shape, strict=True)])


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    def part(start: int, size: int) -> Array:
        shape = replaced(x.shape, axis, int(size))
        return view(x, shape, lambda place: replaced(place, axis, place[axis] + int(start)))

    return list(map(part, itertools.accumulate(sizes, initial=0), sizes))


def _unstack(x: Array, *, axis: int) -> list[Array]:
    parts = _split(x, sizes=[1] * x.shape[axis], axis=axis)
    return [reshaped(part, replaced(x.shape, axis)) for part in parts]


def _concatenate(*parts: Array, dimension: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    code, axis = parts[0].code, dimension
    *starts, length = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    like = Like(replaced(parts[0].shape, axis, length), parts[0].dtype)

    def recipe(place: Place) -> Vector:
        entry, index = None, place[axis]
        for x, start in zip(parts, starts, strict=True):
            within = clip(index - start, 0, x.shape[axis] - 1)
            if isinstance(index, Vector) or within == index - start:
                own = x[replaced(place, axis, within)]
                entry = own if entry is None else where(index >= start, own, entry)
        return entry  # type: ignore[return-value]

    if (result := Array(code, like, recipe, parts, len(parts))).size <= FEW:
        return result.kept()
    with code.inside(innermost(*parts)):
        joined = Stored(code, like, result.varies)
        for x, start in zip(parts, starts, strict=True):
            for place in places(code, x.shape):
                target = replaced(place, axis, place[axis] + start)
                joined.write(flat_index(target, like.shape), x[place])
    return joined


def _stack(*parts: Array, axis: int) -> Array:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return _concatenate(*(reshaped(x, shape) for x in parts), dimension=axis)


def _pad(x: Array, filler: Array, *, padding_config: Any) -> Array:
    axes = [(n, *map(int, config)) for n, config in zip(x.shape, padding_config, strict=True)]
    shape = [before + n + (n - 1) * gap + after for n, before, after, gap in axes]

    def recipe(place: Place) -> Vector:
        inside, source = True, []
        for index, (n, before, _, gap) in zip(place, axes, strict=True):
            nearest = clip(index - before, 0, (n - 1) * (gap + 1)) // (gap + 1)
            inside = inside & (nearest * (gap + 1) == index - before)
            source.append(nearest)
        return where(inside, x[tuple(source)], filler[()])

    return Array(x.code, Like(shape, x.dtype), recipe, [x, filler], 1)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "copy": lambda x: x,
    "name": lambda x, **_: x,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "transpose": transposed,
    "unstack": _unstack,
}
