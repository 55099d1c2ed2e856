"""Matrix products, which is where a network spends its time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxpg.backends.cpu.arrays import FEW, Array, Like, Place, Stored, flat_index, innermost, places
from jaxpg.backends.cpu.code import Code
from jaxpg.backends.cpu.layouts import replaced
from jaxpg.backends.cpu.vectors import FLOAT, INT, LONG, Index, Vector, fma, minimum
from jaxpg.backends.lanes.operations import UnsupportedError

_LEAST_SPARSE = 129  # inputs of a layer; so many are often a grid that is mostly empty
# For larger layers than these, XLA's products make better use of the cache.
_WIDE, _MOST_WEIGHTS = 512, 2**19
_FEW_PAIRS = 2**12

Factors = Callable[[Place, Place], Iterator[Vector]]


def blocks(code: Code, length: int, most: int) -> Iterator[list[Index]]:
    """For a `for` statement over the indices below `length`, up to `most` at a time."""
    for block in code.range(length // most):
        yield [block * most + offset for offset in range(most)]
    if rest := length % most:
        yield list(range(length - rest, length))


def nonzero_blocks(x: Array, most: int) -> Iterator[list[Index]]:
    """The same over a vector's entries, less any that are zero in every lane of a long one.

    The last block may be filled up with the index of the spare entry.
    """
    code = x.code
    if x.size < _LEAST_SPARSE or not x.varies:
        yield from blocks(code, x.size, most)
        return
    if (found := x.scope.find(key := ("nonzero", x))) is None:
        with code.inside(x.scope):
            indices, count = code.allocate(INT, x.size + FEW * FEW), code.variable(0)
            for index in code.range(x.size):
                indices.at(place := count.get()).store(index.astype(INT))
                count.set(place + (x.stored()[index,] != 0).across_lanes("or").astype(LONG))
            indices.at(count.get()).store(code.constant(x.size).widened(FEW * FEW))
            found = x.scope.known[key] = indices, count.get()
    indices, count = found
    for block in code.range((count + most - 1) // most, runs=x.size // most):
        yield [indices.at(block * most + offset).load().astype(LONG) for offset in range(most)]


def add_product(total: Vector | None, a: Vector, b: Vector) -> Vector:
    if total is None:
        return a * b
    in_lanes = a.dtype == FLOAT and a.code.lanes > 1
    return fma(a, b, total) if in_lanes else total.add_in_any_order(a * b)


def _as_floats(x: Array) -> Array:
    if x.dtype == FLOAT:
        return x
    return Array(x.code, Like(x.shape, FLOAT), lambda place: x[place].astype(FLOAT), [x], 1)


def dot(
    a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    code, (summed, batch) = a.code, dimension_numbers
    if preferred_element_type == FLOAT:
        a, b = map(_as_floats, (a, b))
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

    def recipe(place: Place) -> Any:
        total = None
        for term in np.ndindex(inner):
            total = add_product(total, *factors(place, term))
        return total

    if not inner and (len(a.shape), len(b.shape), len(shape)) == (1, 1, 2):
        outer = Array(code, like, recipe, [a, b], 1)
        outer.factors = a, b
        return outer
    sides = math.prod(inner), math.prod(shape)
    if min(sides) >= _WIDE or math.prod(sides) > _MOST_WEIGHTS:
        raise UnsupportedError(f"a wide layer, a product of {a.shape} and {b.shape}")
    if code.lanes == 1 and min(a.size, b.size) > math.prod(inner) and a.size * b.size > _FEW_PAIRS:
        raise UnsupportedError("a product of two matrices, outside a batch")
    if math.prod(inner) <= FEW:  # then it fuses with the layer's activation, and with the next one
        return Array(code, like, recipe, [a.kept(), b.kept()], math.prod(inner))
    is_layer = (len(a.shape), len(b.shape), summed[1]) == (1, 2, (0,)) and not b.varies
    with code.inside(innermost(a, b)):
        result = Stored(code, like, a.varies or b.varies)
        side = code.machine.register_lanes
        if is_layer and result.lanes < side <= result.size and a.dtype == FLOAT:
            _layer_for_few_lanes(a.stored(), b.stored(), result)
            return result
        if is_reread := result.size > min(_most_at_once(result), max(shape, default=1)):
            a.kept()
            b.kept()
        terms: Any = (
            partial(nonzero_blocks, a, 1)
            if is_layer and is_reread
            else partial(places, code, inner)
        )
        in_blocks(result, int(np.argmax(shape or 0)), terms, factors)
    return result


def in_blocks(
    result: Stored, axis: int, terms: Callable[[], Iterable[Sequence[Index]]], factors: Factors
) -> None:
    """Writes at each place the sum of `factors` over `terms()`, which is for a `for` statement.

    Neighbours along `axis` are summed together. They share one factor, which is then loaded once.
    """
    code, shape = result.code, result.shape
    for block in _neighbours(code, shape, axis, _most_at_once(result)):
        zero = code.constant(0, result.dtype).widened(result.lanes)
        totals = [code.variable(zero) for _ in block]
        for term in terms():
            for total, place in zip(totals, block, strict=True):
                total.set(add_product(total.get(), *factors(place, tuple(term))))
        for total, place in zip(totals, block, strict=True):
            result.write(flat_index(place, shape), total.get())


def _most_at_once(result: Stored) -> int:
    machine = result.code.machine
    return machine.accumulators // -(-result.lanes // machine.register_lanes)


def _neighbours(code: Code, shape: Sequence[int], axis: int, most: int) -> Iterator[list[Place]]:
    if not shape:
        yield [()]
        return
    for line in places(code, replaced(shape, axis, 1), unroll=1):
        for block in blocks(code, shape[axis], most):
            yield [replaced(line, axis, index) for index in block]


def _layer_for_few_lanes(x: Stored, weights: Stored, result: Stored) -> None:
    """So few samples cannot fill a register, so it holds one sample's outputs instead."""
    code, lanes, side = x.code, x.lanes, x.code.machine.register_lanes
    for groups in blocks(code, -(-result.size // side), code.machine.accumulators // lanes):
        starts = [minimum(group * side, result.size - side) for group in groups]
        zero = code.constant(0, FLOAT).widened(side)
        totals = [[code.variable(zero) for _ in range(lanes)] for _ in groups]
        for (index,) in nonzero_blocks(x, 1):
            inputs = [x.memory.at(index, lanes).at(lane).load() for lane in range(lanes)]
            rows = [weights.memory.at(index, result.size).at(start).load(side) for start in starts]
            products = itertools.product(rows, inputs)
            for total, (row, entry) in zip(itertools.chain(*totals), products, strict=True):
                total.set(fma(row, entry, total.get()))
        for start, of_lanes in zip(starts, totals, strict=True):
            result.memory.at(start, lanes).store(_interleaved([total.get() for total in of_lanes]))


def _interleaved(vectors: list[Vector]) -> Vector:
    """The first lane of each, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleaved(vectors[::2]), _interleaved(vectors[1::2])
    return even.shuffled([i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)], odd)
