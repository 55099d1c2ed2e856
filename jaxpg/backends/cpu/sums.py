"""Adds up an array of each sample over all the tiles of a shard."""

import itertools

from jaxpg.backends.cpu.arrays import FEW, Array, flat_index, places
from jaxpg.backends.cpu.code import Pointer, UnsupportedError
from jaxpg.backends.cpu.products import add_product, blocks
from jaxpg.backends.cpu.tiles import transposed
from jaxpg.backends.cpu.vectors import FLOAT, Vector, fma, minimum

_MOST_SUMS_BY_LANE = 2**15


class _ByLane:
    """Each entry has a register's worth of sums, which are only added up at the end."""

    def __init__(self, x: Array) -> None:
        if x.size > _MOST_SUMS_BY_LANE:
            raise UnsupportedError(f"a gradient of shape {x.shape} for every sample")
        self._x, self._side = x, x.code.machine.register_lanes
        self._sums = _zeros(x, x.size * self._side)
        for place in places(x.code, x.shape) if not x.factors else ():
            parts = x[place].widened(x.code.lanes).split(self._side)
            address = self._sums.at(flat_index(place, x.shape), self._side)
            address.store(sum(parts, address.load(self._side)))
        if x.factors:
            self._add_products(*x.factors)

    def _add_products(self, a: Array, b: Array) -> None:
        code, order = a.code, 1 if a.size >= b.size else -1
        long, short = (a, b)[::order]
        for i in code.range(long.size):
            for j in code.range(short.size, FEW):
                address = self._sums.at(flat_index((i, j)[::order], self._x.shape), self._side)
                total = address.load(self._side)
                parts = (x.widened(code.lanes).split(self._side) for x in (long[i,], short[j,]))
                for p, q in zip(*parts, strict=True):
                    total = add_product(total, p, q)
                address.store(total)

    def write(self, result: Pointer) -> None:
        code, side, size = self._x.code, self._side, self._x.size
        width = min(side, size)
        for block in code.range(-(-size // width)):
            start = minimum(block * width, size - width)
            rows = [self._sums.at(start + min(i, width - 1), side).load(side) for i in range(side)]
            result.at(start).store(_sum_of_each(rows).shuffled(range(width)))


def _sum_of_each(rows: list[Vector]) -> Vector:
    """Lane i holds the sum of row i. Each round adds the two halves of a transposition's round."""
    count = len(rows)
    while (size := len(rows) // 2) >= 1:
        low = [count + j - size if j & size else j for j in range(count)]
        high = [place + size for place in low]
        pairs = zip(rows[:size], rows[size:], strict=True)
        rows = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs]
    return rows[0]


class _AsProduct:
    """A wide layer's gradient is a matrix product over the lanes, once one side is transposed."""

    def __init__(self, x: Array) -> None:
        assert x.factors is not None
        code, side = x.code, x.code.machine.register_lanes
        self._x, self._side, self._groups = x, side, -(-x.shape[1] // side)
        self._sums = _zeros(x, x.shape[0] * self._groups * side)
        left, right = x.factors[0].stored(), self._by_sample(x.factors[1])
        width = min(self._groups, code.machine.accumulators // 4)
        for groups in blocks(code, self._groups, width):
            for rows in blocks(code, x.shape[0], code.machine.accumulators // len(groups)):
                block = list(itertools.product(rows, groups))
                addresses = [self._sums.at(row * self._groups + group, side) for row, group in block]
                totals = [code.variable(address.load(side)) for address in addresses]
                for lane in code.range(code.lanes):
                    factors = [left.memory.at(row, code.lanes).at(lane).load() for row in rows]
                    others = [right.at(lane * self._groups + g, side).load(side) for g in groups]
                    for total, (a, b) in zip(totals, itertools.product(factors, others), strict=True):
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
            for group in code.range(self._groups, 4):
                start = minimum(group * width, columns - width)
                sums = self._sums.at(row * self._groups, side).at(start).load(width)
                result.at(row, columns).at(start).store(sums)


def _zeros(x: Array, count: int) -> Pointer:
    memory = x.code.allocate(x.dtype, count)
    with x.code.inside(x.code.top):
        memory.clear(count)
    return memory


def added_up(x: Array) -> _ByLane | _AsProduct:
    """Adds this tile's lanes. After the last tile, the result can `write` the sum."""
    is_wide = x.factors and min(x.shape) > FEW and all(factor.varies for factor in x.factors)
    return _AsProduct(x) if is_wide and x.dtype == FLOAT else _ByLane(x)
