"""Matrix products, which is where a network spends its time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxpg.backends.cpu.arrays import FEW, Array, Like, Place, Stored, flat_index, innermost, places
from jaxpg.backends.cpu.code import Code, UnsupportedError
from jaxpg.backends.cpu.layouts import replaced
from jaxpg.backends.cpu.vectors import FLOAT, Index, Vector, fma


def blocks(code: Code, length: int, most: int) -> Iterator[list[Index]]:
    """For a `for` statement over the indices below `length`, up to `most` at a time."""
    for block in code.range(length // most):
        yield [block * most + offset for offset in range(most)]
    if rest := length % most:
        yield list(range(length - rest, length))


def add_product(total: Vector | None, a: Vector, b: Vector) -> Vector:
    if total is None:
        return a * b
    return fma(a, b, total) if a.dtype == FLOAT else total + a * b


def dot(a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Array:
    code, (summed, batch) = a.code, dimension_numbers
    if {a.dtype, b.dtype, preferred_element_type or a.dtype} != {a.dtype} or a.dtype.kind == "b":
        raise UnsupportedError(f"a product of {a.dtype} and {b.dtype}")
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *batch[side])]
        for side, x in enumerate((a, b))
    ]
    shape = (*(a.shape[axis] for axis in (*batch[0], *free[0])), *(b.shape[x] for x in free[1]))
    inner, like = tuple(a.shape[axis] for axis in summed[0]), Like(shape, a.dtype)

    def factors(place: Place, term: Place) -> Iterator[Vector]:
        common, own = place[: len(batch[0])], place[len(batch[0]) :]
        for side, (x, rest) in enumerate(((a, own[: len(free[0])]), (b, own[len(free[0]) :]))):
            axes = *summed[side], *batch[side], *free[side]
            indices = dict(zip(axes, (*term, *common, *rest), strict=True))
            yield x[tuple(indices[axis] for axis in sorted(axes))]

    def recipe(place: Place) -> Vector:
        total = None
        for term in np.ndindex(inner):
            total = add_product(total, *factors(place, term))
        return total  # type: ignore[return-value]

    if math.prod(inner) <= FEW:  # then it fuses with the layer's activation, and with the next one
        if not inner and len(a.shape) == len(b.shape) == len(shape) - 1 == 1:
            result = Array(code, like, recipe, [a, b], 1)
            result.factors = a, b
            return result
        return Array(code, like, recipe, [a.kept(), b.kept()], math.prod(inner))

    with code.inside(innermost(a, b)):
        result = Stored(code, like, a.varies or b.varies)
        most = max(code.machine.accumulators // max(result.lanes // code.machine.register_lanes, 1), 1)
        if result.size > min(most, max(shape, default=1)):
            a.kept()
            b.kept()
        for block in _blocks_of_places(code, shape, most):
            totals = [code.variable(code.constant(0, a.dtype).widened(result.lanes)) for _ in block]
            for term in places(code, inner):
                for total, place in zip(totals, block, strict=True):
                    total.set(add_product(total.get(), *factors(place, term)))
            for total, place in zip(totals, block, strict=True):
                result.write(flat_index(place, shape), total.get())
    return result


def _blocks_of_places(code: Code, shape: Sequence[int], most: int) -> Iterator[list[Place]]:
    """Neighbours along the longest axis. They share one factor, which is then loaded once."""
    if not shape:
        yield [()]
        return
    axis = int(np.argmax(shape))
    for line in places(code, replaced(shape, axis, 1), unroll=1):
        for block in blocks(code, shape[axis], most):
            yield [replaced(line, axis, index) for index in block]
