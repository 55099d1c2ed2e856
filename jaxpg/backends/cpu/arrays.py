"""One sample's arrays, in generated code.

An array is a recipe for its entry at an index. Nothing is computed until an entry is asked for, so
chains of operations fuse into the loop that uses them, and entries that nobody uses cost nothing.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.backends.cpu.code import Code, Pointer, Scope
from jaxpg.backends.cpu.vectors import BOOL, BYTE, FLOAT, INT, KEY, Index, Vector, where
from jaxpg.backends.lanes.operations import UnsupportedError

FEW = 8  # loops over this many entries are unrolled
_MOST_REDONE = 2  # instructions per entry; a dearer array is stored if it is read twice
_LONGEST_CHAIN = 24  # of recipes, which call each other recursively

Shape = tuple[int, ...]
Place = tuple[Index, ...]


def dtype_in_code(dtype: Any) -> np.dtype:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if dtype.name == "key<fry>" and jax.config.jax_threefry_partitionable:
            return KEY
    elif isinstance(dtype, np.dtype) and (
        dtype == FLOAT or (dtype.kind in "biu" and dtype.itemsize <= 4)
    ):
        return dtype
    raise UnsupportedError(f"values of type {dtype}")


def word_for(dtype: np.dtype, varies: bool) -> np.dtype:
    """In memory. A flag in each lane takes a whole word, which a gather can fetch."""
    return (INT if varies else BYTE) if dtype == BOOL else dtype


def flat_index(place: Place, shape: Shape) -> Index:
    flat = 0
    for index, size in zip(place, shape, strict=True):
        flat = index if isinstance(flat, int) and flat == 0 else flat * size + index
    return flat


def places(code: Code, shape: Shape, unroll: int | None = None) -> Iterator[Place]:
    """For a `for` statement over every index of an array."""
    if not shape:
        yield ()
        return
    unroll = unroll or (FEW if math.prod(shape) <= FEW else 1)
    for index in code.range(shape[0], unroll):
        for rest in places(code, shape[1:], unroll):
            yield index, *rest


def _varies(place: Place) -> bool:
    return any(isinstance(index, Vector) and index.lanes > 1 for index in place)


def innermost(*values: "Array | Vector") -> Scope:
    return max((x.scope for x in values), key=lambda scope: scope.depth)


class Array:
    """`recipe` gives the entry at a place, for `cost` instructions, from entries of `sources`.

    An array that `varies` differs from lane to lane. Its `scope` is the outermost one in which it
    has a meaning, so what does not depend on a loop is computed in front of it.
    """

    def __init__(
        self,
        code: Code,
        like: Any,
        recipe: Callable[[Place], Vector],
        sources: Sequence["Array"] = (),
        cost: int = 0,
    ) -> None:
        self.code, self._recipe = code, recipe
        self.shape: Shape = tuple(like.shape)
        is_own = isinstance(like, Like | Array)
        self.dtype: np.dtype = like.dtype if is_own else dtype_in_code(like.dtype)
        self.size = math.prod(self.shape)
        self.scope = innermost(*sources) if sources else code.top
        self.varies: bool = any(x.varies for x in sources)
        self.cost: int = cost + sum(x.cost for x in sources)
        self.chain: int = 1 + max((x.chain for x in sources), default=0)
        self.factors: tuple[Array, Array] | None = None  # if it is their outer product
        self.is_dense = False  # it is known not to be mostly zeros
        self.is_spare = False  # its one reader may write over it
        self._kept = False
        self._stored: Stored | None = None

    def __getitem__(self, place: Place) -> Vector:
        place = tuple(0 if size == 1 else i for i, size in zip(place, self.shape, strict=True))
        scope = innermost(self, *(index for index in place if isinstance(index, Vector)))
        if self._kept and not self._is_picked_from_few(place):
            is_in_a_loop = scope is not self.scope
            is_read_last = scope.is_last_reader and scope.parent is self.scope
            if (is_in_a_loop and not is_read_last) or (_varies(place) and not self.varies):
                self.stored()
        key = self, *(index.name if isinstance(index, Vector) else index for index in place)
        with self.code.inside(scope):
            if (entry := self.code.scope.find(key)) is None:
                entry = self.code.scope.known[key] = self._entry(place)
        return entry

    def _entry(self, place: Place) -> Vector:
        if not self._is_picked_from_few(place):
            return (self._stored or self)._recipe(place)
        wanted, (first, *others) = flat_index(place, self.shape), np.ndindex(self.shape)
        entry = self[first]
        for number, other in enumerate(others, 1):
            entry = where(wanted == number, self[other], entry)
        return entry

    def _is_picked_from_few(self, place: Place) -> bool:
        """Then a chain of selects beats fetching from a different address in each lane."""
        return self.size <= FEW and _varies(place)

    def kept(self, most_redone: int = 0) -> "Array":
        """Say that entries will be read more than once. It is stored when a loop first reads it."""
        if self.cost > most_redone:
            self._kept, self.cost = True, 0
        return self

    def shared(self) -> "Array":
        """Say that it has more than one reader."""
        self.is_spare = False
        return self.kept(_MOST_REDONE)

    def settled(self) -> "Array":
        """Compute it now, from its sources as they stand."""
        if self.size <= FEW:
            for place in np.ndindex(self.shape):
                self[place]
        else:
            self.stored()
        self._kept, self.cost, self.chain = True, 0, 0
        return self

    def shortened(self) -> "Array":
        return self.settled() if self.size == 1 or self.chain > _LONGEST_CHAIN else self

    def stored(self) -> "Stored":
        if self._stored is None:
            self._kept = False
            with self.code.inside(self.scope):
                self._stored = self.copied(self.varies)
        return self._stored

    def copied(self, varies: bool) -> "Stored":
        copy = Stored(self.code, self, varies)
        copy.assign(self)
        return copy


class Like:
    """A shape, and a dtype as the code has it."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype


class Stored(Array):
    """An array in memory. If it varies, each entry's lanes lie side by side."""

    def __init__(self, code: Code, like: Any, varies: bool, memory: Pointer | None = None) -> None:
        super().__init__(code, like, lambda place: self.read(flat_index(place, self.shape)))
        varies = varies and code.lanes > 1
        self.scope, self.varies, self.lanes = code.scope, varies, code.lanes if varies else 1
        if memory is None:  # with one more entry, for writes that must go nowhere
            memory = code.allocate(word_for(self.dtype, varies), (self.size + 1) * self.lanes)
        self.memory = memory

    def _address(self, flat: Index) -> Pointer:
        address = self.memory.at(flat, self.lanes)
        has_own_lane = self.varies and address.lanes > 1
        return address.at(self.code.lane_numbers()) if has_own_lane else address

    def read(self, flat: Index) -> Vector:
        """As it is now. Indexing may give what it was when it was first read in this scope."""
        return self._address(flat).load(self.lanes).astype(self.dtype)

    def write(self, flat: Index, entry: Vector) -> None:
        self._address(flat).store(entry.astype(self.memory.dtype).widened(self.lanes))

    def assign(self, other: Array) -> None:
        for place in places(self.code, self.shape):
            self.write(flat_index(place, self.shape), other[place])

    def view(self, shape: Shape | None = None) -> "Stored":
        """The same memory, as it stands in the present scope."""
        like = Like(self.shape if shape is None else shape, self.dtype)
        return Stored(self.code, like, self.varies, self.memory)

    def stored(self) -> "Stored":
        return self

    def settled(self) -> "Stored":
        return self


def scalar(entry: Vector) -> Array:
    """One that was computed in the present scope."""
    array = Array(entry.code, Like((), entry.dtype), lambda _: entry)
    array.scope, array.varies = entry.code.scope, entry.lanes > 1
    return array


def constant(code: Code, values: np.ndarray) -> Array:
    @functools.cache
    def table() -> Stored:
        with code.inside(code.top):
            stored = Stored(code, values, varies=False)
            for number, value in enumerate(values.flat):
                stored.write(number, code.constant(value, values.dtype))
        return stored

    def recipe(place: Place) -> Vector:
        is_known = not any(isinstance(index, Vector) for index in place)
        return code.constant(values[place], values.dtype) if is_known else table()[place]

    return Array(code, values, recipe)


def overwrite(targets: Sequence[Stored], values: Sequence[Array]) -> None:
    """All at once: the values may be recipes that read the targets."""

    def apart(target: Stored, x: Array) -> Any:
        if isinstance(x, Stored) and x.memory is target.memory:
            return []  # it has not changed
        if x.size <= FEW:
            return [x[place] for place in np.ndindex(x.shape)]
        is_a_target = any(x.stored().memory is other.memory for other in targets)
        return x.copied(x.varies) if is_a_target else x.stored()

    fixed = list(map(apart, targets, values))
    for target, value in zip(targets, fixed, strict=True):
        if isinstance(value, Array):
            target.assign(value)
        else:
            for number, entry in enumerate(value):
                target.write(number, entry)
