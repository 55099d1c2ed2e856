"""Moves a tile of samples between XLA's arrays, where each is a row, and the lanes."""

from collections.abc import Iterator
from typing import Any

from jaxpg.backends.cpu.arrays import Array, Stored
from jaxpg.backends.cpu.code import Code, Pointer
from jaxpg.backends.cpu.vectors import BOOL, INT, LONG, Index, Vector, minimum, where


def swaps(lanes: int, size: int) -> tuple[list[int], list[int]]:
    """Two shuffles of a pair of rows: one takes the even blocks of `size`, and one the odd ones."""
    even = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
    return even, [place + size for place in even]


def transposed(rows: list[Vector], wide_first: bool = True) -> list[Vector]:
    """A square's columns. Each round swaps blocks of one size, and the rounds commute."""
    count = len(rows)
    sizes = [1 << power for power in range(count.bit_length() - 1)]
    for size in reversed(sizes) if wide_first else sizes:
        low, high = swaps(count, size)
        rows = [
            rows[i & ~size].shuffled(high if i & size else low, rows[i | size])
            for i in range(count)
        ]
    return rows


class Tile:
    """Which sample each lane holds. Those from `count` on repeat a real one, so they do no harm.

    If it `is_whole`, the lanes hold the samples from `first` on, in order.
    """

    def __init__(
        self, code: Code, rows: Vector, first: Vector, is_whole: Vector, count: Vector
    ) -> None:
        self._code, self._first, self._is_whole, self.count = code, first, is_whole, count
        self._rows = code.allocate(INT, code.lanes)
        self._rows.store(rows)

    @classmethod
    def of_range(cls, code: Code, first: Vector, total: int) -> "Tile":
        rows = minimum(code.lane_numbers() + first, total - 1)
        count = minimum(total - first, code.lanes)
        return cls(code, rows, first, count == code.lanes, count)

    def load(self, array: Pointer, like: Any) -> Stored:
        result = Stored(self._code, like, varies=True)
        if result.size == 1:
            with self._code.when(self._is_whole):
                result.write(0, array.at(self._first).load(result.lanes))
            with self._code.when(~self._is_whole, rarely=True):
                for lane in self._code.range(result.lanes):
                    entry = array.at(self._rows.at(lane).load()).load()
                    result.memory.at(lane).store(entry.astype(result.memory.dtype))
            return result
        for rows, columns in self._squares(array, result):
            loaded = [row.load(len(columns)) for row in rows]
            square = [x.shuffled([min(i, x.lanes) for i in range(len(rows))]) for x in loaded]
            for column, entry in zip(columns, transposed(square), strict=False):
                column.store(entry.astype(column.dtype))
        return result

    def store(self, array: Pointer, value: Array) -> None:
        if value.size == 1:
            entry = value[(0,) * len(value.shape)].astype(array.dtype).widened(self._code.lanes)
            with self._code.when(self._is_whole):
                array.at(self._first).store(entry)
            with self._code.when(~self._is_whole, rarely=True):
                (spare := self._code.allocate(array.dtype, entry.lanes)).store(entry)
                for lane in self._code.range(self.count):
                    array.at(self._rows.at(lane).load()).store(spare.at(lane).load())
            return
        stored = value.stored() if value.varies else value.copied(varies=True)
        for rows, columns in self._squares(array, stored):
            square = [column.load(len(rows)).astype(array.dtype) for column in columns]
            unused = Vector(self._code, "poison", array.dtype, len(rows))
            square += [unused] * (len(rows) - len(square))
            for row, entry in zip(rows, transposed(square, wide_first=False), strict=True):
                row.store(entry.shuffled(range(len(columns))))

    def clear(self, array: Pointer, like: Any) -> None:
        """For a tile of a range."""
        array.at(self._first, like.size).clear(self.count * like.size)

    def _squares(
        self, array: Pointer, lanes: Stored
    ) -> Iterator[tuple[list[Pointer], list[Pointer]]]:
        """Where each square's rows and columns are. The last may overlap the one before."""
        code, side = self._code, min(self._code.machine.register_lanes, self._code.lanes)
        if not (width := min(side, lanes.size)):
            return
        for part in code.range(code.lanes // side):
            samples = [self._rows.at(part * side + lane).load() for lane in range(side)]
            for start in code.windows(lanes.size, width):
                corner = lanes.memory.at(start, code.lanes).at(part * side)
                rows = [array.at(start).at(sample, lanes.size) for sample in samples]
                yield rows, [corner.at(entry, code.lanes) for entry in range(width)]


def tiles_in_mask(
    code: Code, mask: Pointer | None, total: int, shard: Vector, shards: int
) -> Iterator[Tile]:
    """For a `for` statement over one shard's samples, a tile at a time.

    Samples outside the mask are never read. Those among them queue up until they fill a tile.
    """
    lanes, tiles = code.lanes, -(-total // code.lanes)
    if mask is None:
        start, stop = (tiles * (shard + end) // shards for end in (0, 1))
        for number in code.range(stop - start, runs=-(-tiles // shards)):
            yield Tile.of_range(code, (start + number) * lanes, total)
        return

    # Episodes are longest in the first rows, so the shards take turns.
    turn = min(-(-tiles // shards), 16)
    cursor, queued = code.variable(shard * turn), code.variable(0)
    queue = code.allocate(INT, 2 * lanes)
    first, is_whole = code.variable(0), code.variable(code.constant(False, BOOL))
    with code.loop(runs=-(-tiles // shards)) as leave_unless:
        is_whole.set(False)
        with code.loop() as stop_unless:
            number = cursor.get()
            stop_unless((number < tiles) & (queued.get() < lanes) & ~is_whole.get())
            ends_turn = (number + 1) % turn == 0
            cursor.set(where(ends_turn, number + (shards - 1) * turn, number) + 1)
            first.set(start := number * lanes)
            some, every = _look_ahead(code, mask, start, total)
            is_whole.set(every)
            with code.when(some & ~every):
                for lane in code.range(minimum(total - start, lanes)):
                    queue.at(place := queued.get()).store((start + lane).astype(INT))
                    queued.set(place + mask.at(start + lane).load().astype(BOOL).astype(LONG))
        whole, waiting = is_whole.get(), queued.get()
        leave_unless(whole | (waiting > 0))
        taken = where(whole, 0, minimum(waiting, lanes))
        queued.set(waiting - taken)
        counts, last = code.lane_numbers() < taken, queue.at(waiting - taken)
        queued_rows = where(counts, last.load(lanes), last.load())
        rows = where(whole, code.lane_numbers() + first.get(), queued_rows)
        yield Tile(code, rows, first.get(), whole, where(whole, lanes, taken))


def _look_ahead(code: Code, mask: Pointer, start: Index, total: int) -> tuple[Vector, Vector]:
    """Whether the tile from `start` may hold a sample inside the mask, and whether it is full."""
    is_last = start + code.lanes > total
    if total < code.lanes:
        return is_last, ~is_last
    flags = mask.at(minimum(start, total - code.lanes)).load(code.lanes) != 0
    return flags.across_lanes("or"), flags.across_lanes("and") & ~is_last
