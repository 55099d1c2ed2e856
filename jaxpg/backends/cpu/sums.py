"""Adds up an array of each sample over all the tiles of a shard."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxpg.backends.cpu.arrays import FEW, Array, flat_index, places
from jaxpg.backends.cpu.code import CACHE_LINE, Code, Pointer
from jaxpg.backends.cpu.products import add_product, blocks, nonzero_blocks
from jaxpg.backends.cpu.tiles import swaps, transposed
from jaxpg.backends.cpu.vectors import FLOAT, Index, Vector, fma, minimum, where
from jaxpg.backends.lanes.operations import UnsupportedError

# Entries, in a layer's gradient and in any other. A table's is mostly zeros, which XLA skips.
_MOST_IN_A_LAYER, _MOST_IN_A_TABLE = 2**15, 2**11


class _ByLane:
    """Each entry has a register's worth of sums, which are only added up at the end."""

    def __init__(self, x: Array) -> None:
        is_layer = len(x.shape) < 2 or x.factors or x.is_dense
        if x.size > (_MOST_IN_A_LAYER if is_layer else _MOST_IN_A_TABLE):
            raise UnsupportedError(f"a gradient of shape {x.shape} for every sample")
        self._x, self._side = x, x.code.machine.register_lanes
        self._sums = _zeros(x, x.size * self._side)
        # Sums lie in the order in which they are visited: for a product, the longer side first.
        self._is_turned = x.factors is not None and x.shape[0] < x.shape[1]
        self.length = max(x.shape) if x.factors else math.prod(x.shape[:1])

    def _registers(self, entry: Vector) -> list[Vector]:
        return entry.widened(entry.code.lanes).split(self._side)

    def add(self, index: Index) -> None:
        """The entries at one index below `length`."""
        x = self._x
        if x.factors:
            long, short = x.factors[:: -1 if self._is_turned else 1]
            self._add_products(long[index,], short, self._sums.at(index, short.size * self._side))
            return
        for rest in places(x.code, x.shape[1:]):
            place = (index, *rest)[: len(x.shape)]
            address = self._sums.at(flat_index(place, x.shape), self._side)
            address.store(sum(self._registers(x[place]), address.load(self._side)))

    def _add_products(self, entry: Vector, short: Array, sums: Pointer) -> None:
        for index in short.code.range(short.size, FEW):
            address = sums.at(index, self._side)
            total, others = address.load(self._side), self._registers(short[index,])
            if entry.flags is None:
                for a, b in zip(self._registers(entry), others, strict=True):
                    total = add_product(total, a, b)
            else:  # additions have units of their own, and leave the multipliers free
                for flag, b in zip(self._registers(entry.flags), others, strict=True):
                    total = where(flag, total + b, total)
            address.store(total)

    def write(self, result: Pointer) -> None:
        code, side, size, shape = self._x.code, self._side, self._x.size, self._x.shape
        width = min(side, size)
        for start in code.windows(size, width):
            entries = [start + min(i, width - 1) for i in range(side)]
            if self._is_turned:
                entries = [i % shape[1] * shape[0] + i // shape[1] for i in entries]
            rows = [self._sums.at(entry, side).load(side) for entry in entries]
            result.at(start).store(_sum_of_each(rows).shuffled(range(width)))


def _sum_of_each(rows: list[Vector]) -> Vector:
    """Lane i holds the sum of row i. Each round adds the two halves of a transposition's round."""
    count = len(rows)
    while (size := len(rows) // 2) >= 1:
        low, high = swaps(count, size)
        pairs = zip(rows[:size], rows[size:], strict=True)
        rows = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs]
    return rows[0]


class _AsProduct:
    """A wide layer's gradient is a matrix product over the lanes, once one side is transposed."""

    def __init__(self, x: Array) -> None:
        assert x.factors is not None
        code, side = x.code, x.code.machine.register_lanes
        self._x, self._side, self._groups = x, side, -(-x.shape[1] // side)
        self._sums = _zeros(x, (x.shape[0] + 1) * self._groups * side)
        left, right = x.factors[0].stored(), self._by_sample(x.factors[1])
        width = min(self._groups, code.machine.accumulators // 4)
        for groups in blocks(code, self._groups, width):
            for rows in nonzero_blocks(x.factors[0], code.machine.accumulators // len(groups)):
                block = list(itertools.product(rows, groups))
                addresses = [
                    self._sums.at(row * self._groups + group, side) for row, group in block
                ]
                totals = [code.variable(address.load(side)) for address in addresses]
                for lane in code.range(code.lanes):
                    factors = [left.memory.at(row, code.lanes).at(lane).load() for row in rows]
                    others = [right.at(lane * self._groups + g, side).load(side) for g in groups]
                    pairs = itertools.product(factors, others)
                    for total, (a, b) in zip(totals, pairs, strict=True):
                        total.set(fma(a, b, total.get()))
                for address, total in zip(addresses, totals, strict=True):
                    address.store(total.get())

    def _by_sample(self, x: Array) -> Pointer:
        code, side, stored = x.code, self._side, x.stored().memory
        result = code.allocate(FLOAT, code.lanes * self._groups * side)
        for group in code.range(self._groups):
            entries = [group * side + i for i in range(side)]
            if x.size % side:
                entries = [minimum(entry, x.size - 1) for entry in entries]
            for part in code.range(code.lanes // side):
                square = [stored.at(i, code.lanes).at(part * side).load(side) for i in entries]
                for lane, row in enumerate(transposed(square)):
                    result.at((part * side + lane) * self._groups + group, side).store(row)
        return result

    def write(self, result: Pointer) -> None:
        code, side, (rows, columns) = self._x.code, self._side, self._x.shape
        width = min(side, columns)
        for row in code.range(rows):
            for start in code.windows(columns, width, unroll=4):
                sums = self._sums.at(row * self._groups, side).at(start).load(width)
                result.at(row, columns).at(start).store(sums)


def _zeros(x: Array, count: int) -> Pointer:
    memory = x.code.allocate(x.dtype, count)
    with x.code.inside(x.code.top):
        memory.clear(count)
    return memory


def _total(x: Array) -> _ByLane | _AsProduct | None:
    # One that is the same in lanes that count and in those that do not is zero.
    if not (x.varies and x.size):
        return None
    is_wide = x.factors and min(x.shape) > FEW and all(factor.varies for factor in x.factors)
    return _AsProduct(x) if is_wide and x.dtype == FLOAT else _ByLane(x)


def added_up(code: Code, terms: Sequence[Array]) -> list[Any]:
    """Adds this tile's lanes to a total for each term."""
    totals = list(map(_total, terms))
    by_lane = [total for total in totals if isinstance(total, _ByLane)]
    # A layer's bias and its thin neighbours share one loop, so what they share is never stored.
    for length in sorted({total.length for total in by_lane}):
        for index in code.range(length, FEW):
            code.scope.is_last_reader = length > FEW
            for total in by_lane:
                if total.length == length:
                    total.add(index)
    return totals


def over_shards(
    terms: Sequence[Array], totals: Sequence[Any], shards: int, finish: Code, results: list[Pointer]
) -> int:
    """Each shard writes its totals, and `finish` adds them in order. Gives the bytes of a shard."""
    lines = (-(-x.size * x.dtype.itemsize // CACHE_LINE) * x.varies for x in terms)
    *starts, shard_bytes = itertools.accumulate((CACHE_LINE * n for n in lines), initial=0)
    for x, total, start, result in zip(terms, totals, starts, results, strict=True):
        size = x.size
        if total is None:
            result.clear(size)
            continue
        total.write(Pointer(x.code, "%sums").at(start).to(result.dtype))
        width = min(4 * finish.machine.register_lanes, size)
        for place in finish.windows(size, width):
            so_far = finish.variable(finish.constant(0, result.dtype).widened(width))
            for shard in finish.range(shards):
                own = Pointer(finish, "%sums").at(shard, shard_bytes).at(start).to(result.dtype)
                so_far.set(so_far.get() + own.at(place).load(width))
            result.at(place).store(so_far.get())
    return shard_bytes
