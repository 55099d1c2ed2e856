"""Operations that read or write at computed places. No index can reach outside its array."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax

from jaxpg.backends.cpu import elementwise
from jaxpg.backends.cpu.arrays import (
    Array,
    Like,
    Place,
    Shape,
    Stored,
    flat_index,
    innermost,
    places,
)
from jaxpg.backends.cpu.layouts import reshaped
from jaxpg.backends.cpu.vectors import INT, UINT, Index, Vector, clip, minimum, where


def _clamped(start: Vector, most: int) -> tuple[Index, Vector]:
    """The nearest index from 0 to `most`, and whether that is `start` itself."""
    start = (minimum(start, 2**31 - 1) if start.dtype == UINT else start).astype(INT)
    nearest = clip(start, 0, most)
    return nearest if most else 0, nearest == start


def _window(x: Array, starts: Sequence[Array], sizes: Shape, place: Place) -> Place:
    axes = zip(starts, x.shape, sizes, place, strict=True)
    return tuple(_clamped(start[()], n - size)[0] + index for start, n, size, index in axes)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    def recipe(place: Place) -> Vector:
        return x[_window(x, starts, slice_sizes, place)]

    return Array(x.code, Like(slice_sizes, x.dtype), recipe, [x, *starts], 3)


def _writable(x: Array, *others: Array) -> Stored:
    """`x` in memory that may be changed: its own, if nothing else will read that."""
    varies = any(array.varies for array in (x, *others))
    if isinstance(x, Stored) and x.is_spare and x.scope is x.code.scope and x.varies == varies:
        result = x.view()
    else:
        result = x.copied(varies)
    result.is_spare = True
    return result


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    with x.code.inside(innermost(x, update, *starts)):
        result = _writable(x, update, *starts)
        for place in places(x.code, update.shape):
            target = _window(x, starts, update.shape, place)
            result.write(flat_index(target, x.shape), update[place])
    return result


class _Windows:
    """Where a gather's or a scatter's windows lie. `numbers` are its dimension numbers."""

    def __init__(self, x: Array, indices: Array, numbers: Any) -> None:
        self._x, self._indices = x, indices.kept()
        self.offset_axes, collapsed, self._indexed, self._batch, self._batch_in_indices = numbers
        self.axes = [a for a in range(len(x.shape)) if a not in (*collapsed, *self._batch)]

    def source(self, place: Place, sizes: Sequence[int]) -> tuple[Place, Any]:
        """The place in the array, for one among the windows; and whether that window fits."""
        batch = [index for axis, index in enumerate(place) if axis not in self.offset_axes]
        found: list[Index] = [0] * len(sizes)
        fits: Any = True
        for axis, other in zip(self._batch, self._batch_in_indices, strict=True):
            found[axis] = batch[other]
        for column, axis in enumerate(self._indexed):
            most = self._x.shape[axis] - sizes[axis]
            found[axis], unmoved = _clamped(self._indices[*batch, column], most)
            fits = fits & unmoved
        for axis, other in zip(self.axes, self.offset_axes, strict=True):
            found[axis] = found[axis] + place[other]
        return tuple(found), fits


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    **others: Any,
) -> Array:
    windows, shape = _Windows(x, indices, dimension_numbers), list(indices.shape[:-1])
    for axis, other in zip(windows.axes, windows.offset_axes, strict=True):
        shape.insert(other, slice_sizes[axis])

    last_two = [len(x.shape) - 2, len(x.shape) - 1]
    if (
        not x.varies
        and windows.axes[-2:] == last_two
        and windows.offset_axes[-2:] == (len(shape) - 2, len(shape) - 1)
        and slice_sizes[-2:] == x.shape[-2:]
        and not set(last_two) & set(dimension_numbers.start_index_map)
    ):  # whole rows are taken, and one long loop copies them faster than several short ones
        row = x.shape[-2] * x.shape[-1]
        numbers = dimension_numbers._replace(offset_dims=windows.offset_axes[:-1])
        merged: Any = {"dimension_numbers": numbers, "slice_sizes": (*slice_sizes[:-2], row)}
        rows = _gather(reshaped(x, (*x.shape[:-2], row)), indices, mode=mode, **merged, **others)
        return reshaped(rows, tuple(shape))

    def recipe(place: Place) -> Vector:
        source, fits = windows.source(place, slice_sizes)
        fills = mode == lax.GatherScatterMode.FILL_OR_DROP
        return where(fits, x[source], others["fill_value"]) if fills else x[source]

    return Array(x.code, Like(shape, x.dtype), recipe, [x.kept(), indices], 3)


def _scatter(
    combine: Callable[[Vector, Vector], Vector] | None,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    windows, sizes = _Windows(x, indices, dimension_numbers), [1] * len(x.shape)
    for axis, other in zip(windows.axes, windows.offset_axes, strict=True):
        sizes[axis] = updates.shape[other]
    with x.code.inside(innermost(x, indices, updates)):
        result = _writable(x, indices, updates)
        for place in places(x.code, updates.shape):
            target, fits = windows.source(place, sizes)
            flat, entry = flat_index(target, x.shape), updates[place]
            entry = combine(result.read(flat), entry) if combine else entry
            clips = mode == lax.GatherScatterMode.CLIP
            result.write(flat if clips else where(fits, flat, x.size), entry)
    return result


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, operator.add),
    "scatter-max": partial(_scatter, elementwise.larger),
    "scatter-min": partial(_scatter, elementwise.smaller),
    "scatter-mul": partial(_scatter, operator.mul),
}
