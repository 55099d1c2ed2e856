"""Writes one function in LLVM's language: its loops, branches, variables and memory."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.vectors import (
    BOOL,
    BYTE,
    INT,
    LONG,
    Index,
    Vector,
    literal,
    minimum,
    type_name,
)
from jaxpg.backends.lanes.operations import UnsupportedError

CACHE_LINE = 64
_MOST_INSTRUCTIONS = 40_000  # which bounds the time to compile
_MOST_SCRATCH_BYTES = 2**24  # for each thread
_MOST_VECTOR_BYTES = 3 * 2**20  # of all its values together, which bounds what spills to the stack


@dataclass(eq=False)
class Scope:
    """The inside of a loop or a branch.

    Its lines join its parent's only once it is closed. Until then, more can be put in front of it.
    """

    parent: "Scope | None" = None
    depth: int = 0
    runs: int = 1  # about how often, in one call of the function
    is_last_reader: bool = False  # so that what it reads need not be stored for others
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)

    def find(self, key: Hashable) -> Any:
        scope: Scope | None = self
        while scope and key not in scope.known:
            scope = scope.parent
        return scope.known[key] if scope else None


class Pointer:
    """Where an array of `dtype` starts. Its indices count numbers, whatever is loaded."""

    def __init__(self, code: "Code", name: str, dtype: np.dtype = BYTE, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    def __str__(self) -> str:
        return f"ptr {self.name}" if self.lanes == 1 else f"<{self.lanes} x ptr> {self.name}"

    def to(self, dtype: np.dtype) -> "Pointer":
        return Pointer(self.code, self.name, dtype, self.lanes)

    def at(self, index: Index, stride: int = 1) -> "Pointer":
        """`index * stride` numbers further on. An index with lanes gives an address in each."""
        index = index if isinstance(index, Vector) else self.code.constant(index, LONG)
        row, lanes = f"[{stride} x {type_name(self.dtype)}]", max(self.lanes, index.lanes)
        name = self.code.compute(f"getelementptr inbounds {row}, {self}, {index}", LONG).name
        return Pointer(self.code, name, self.dtype, lanes)

    def load(self, lanes: int = 1) -> Vector:
        if self.lanes > 1:
            every, unused = self._every_lane(), self.code.constant(0, self.dtype)
            operands = self, self.code.constant(1), every, unused.widened(self.lanes)
            return self.code.intrinsic("masked.gather", self.dtype, self.lanes, *operands)
        text = f"load {type_name(self.dtype, lanes)}, {self}, align 1"
        return self.code.do(text, self.dtype, lanes)

    def store(self, value: Any) -> None:
        value = (
            value if isinstance(value, Vector | Pointer) else self.code.constant(value, self.dtype)
        )
        if self.lanes > 1:
            operands = value.widened(self.lanes), self, self.code.constant(1), self._every_lane()
            self.code.intrinsic("masked.scatter", None, 1, *operands)
        else:
            self.code.line(f"store {value}, {self}, align 1")

    def load_pointer(self) -> "Pointer":
        return Pointer(self.code, self.code.do(f"load ptr, {self}", LONG).name)

    def address(self) -> Vector:
        return self.code.compute(f"ptrtoint {self} to i64", LONG)

    def clear(self, count: Index) -> None:
        size = self.code.constant(self.dtype.itemsize, LONG) * count
        zero, volatile = self.code.constant(0, BYTE), self.code.constant(False, BOOL)
        self.code.intrinsic("memset", None, 1, self, zero, size, volatile)

    def _every_lane(self) -> Vector:
        return self.code.constant(True, BOOL).widened(self.lanes)


class Variable:
    def __init__(self, code: "Code", initial: Vector) -> None:
        self._code, self._like, self._place = code, initial, code.on_stack(initial.type)
        self.set(initial)

    def get(self) -> Vector:
        like = self._like
        return self._code.do(f"load {like.type}, {self._place}", like.dtype, like.lanes)

    def set(self, value: Any) -> None:
        like = self._like
        self._code.line(
            f"store {like.like(value).astype(like.dtype).widened(like.lanes)}, {self._place}"
        )


class Code:
    """`lanes` is how many samples it works on at once. `%scratch` is memory of its own."""

    def __init__(self, machine: Machine, lanes: int = 1) -> None:
        self.machine, self.lanes = machine, lanes
        self.scope = self.top = Scope()
        self.scratch_bytes = self._working_bytes = self._vector_bytes = 0
        self.work = 0  # about how many instructions one call runs
        self.declarations: dict[str, str] = {}
        self._names, self._stack = itertools.count(), list[str]()

    def definition(self, signature: str, last: str = "ret void") -> str:
        return "\n".join([f"define {signature} {{", *self._stack, *self.top.lines, last, "}"])

    def line(self, text: str) -> None:
        self.scope.lines.append(text)
        self.work += self.scope.runs

    def do(self, text: str, dtype: np.dtype, lanes: int = 1) -> Vector:
        self.line(f"{(name := self._name())} = {text}")
        self._vector_bytes += lanes * dtype.itemsize
        if self._vector_bytes > _MOST_VECTOR_BYTES:
            raise UnsupportedError("a program too long for a kernel")
        return Vector(self, name, dtype, lanes)

    def compute(self, text: str, dtype: np.dtype, lanes: int = 1) -> Vector:
        """The same for an instruction that depends only on its operands, so that once is enough."""
        if (found := self.scope.find(key := (text, dtype))) is None:
            found = self.scope.known[key] = self.do(text, dtype, lanes)
        return found

    def call(
        self, function: str, dtype: Any, lanes: int, *operands: Any, pure: bool = False
    ) -> Any:
        """A function by its name, or a register that holds one. No `dtype` means no result."""
        result = "void" if dtype is None else type_name(dtype, lanes)
        if function.startswith("@"):
            types = ", ".join(str(x).removesuffix(f" {x.name}") for x in operands)
            self.declarations.setdefault(function, f"declare {result} {function}({types})")
        text = f"call {result} {function}({', '.join(map(str, operands))})"
        if dtype is None:
            return self.line(text)
        return (self.compute if pure else self.do)(text, dtype, lanes)

    def intrinsic(self, name: str, dtype: Any, lanes: int, *operands: Any) -> Any:
        # LLVM puts the suffix right by itself. It only has to differ from type to type.
        suffix = ".".join(f"{x.lanes}{x.dtype}" for x in operands) + f".{dtype}"
        pure = all(isinstance(x, Vector) for x in operands)
        return self.call(f"@llvm.{name}.{suffix}", dtype, lanes, *operands, pure=pure)

    def constant(self, value: Any, dtype: np.dtype = INT) -> Vector:
        return Vector(self, literal(value, dtype), dtype, known=value)

    def lane_numbers(self) -> Vector:
        numbers = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        return Vector(self, f"<{numbers}>", INT, self.lanes)

    def variable(self, initial: Any) -> Variable:
        return Variable(self, self.constant(0, LONG).like(initial))

    def on_stack(self, type_: str) -> Pointer:
        self._stack.append(f"{(name := self._name())} = alloca {type_}")
        return Pointer(self, name)

    def allocate(self, dtype: np.dtype, count: int, *, is_tape: bool = False) -> Pointer:
        """A tape is used a row at a time, so the limit on its size is its owner's to set."""
        start, size = self.scratch_bytes, -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        self.scratch_bytes += size
        self._working_bytes += 0 if is_tape else size
        if self._working_bytes > _MOST_SCRATCH_BYTES:
            raise UnsupportedError("arrays too large for a kernel")
        with self.inside(self.top):
            return Pointer(self, "%scratch").at(start).to(dtype)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Write to a scope further out, in front of those that are open within it."""
        self.scope, before = scope, self.scope
        yield
        self.scope = before

    @contextmanager
    def when(self, condition: Any, *, rarely: bool = False) -> Iterator[None]:
        then, after = self._name(), self._name()
        branch = f"br {condition}, label {then}, label {after}"
        with self._nested(0 if rarely else 1) as lines:
            yield
        self.scope.lines += [branch, f"{then[1:]}:", *lines, f"br label {after}", f"{after[1:]}:"]

    def return_if(self, condition: Vector, result: Vector) -> None:
        with self.when(condition, rarely=True):
            self.line(f"ret {result}")
            self.line(f"{self._name()[1:]}:")

    @contextmanager
    def loop(self, runs: int = 1) -> Iterator[Any]:
        """Repeats its body. That is given a function, which leaves unless its argument holds."""
        start, after = self._name(), self._name()

        def leave_unless(condition: Vector) -> None:
            self.line(f"br {condition}, label {(rest := self._name())}, label {after}")
            self.line(f"{rest[1:]}:")

        with self._nested(runs) as lines:
            yield leave_unless
        again = f"br label {start}"
        self.scope.lines += [again, f"{start[1:]}:", *lines, again, f"{after[1:]}:"]

    def range(self, count: Index, unroll: int = 1, runs: int = 1) -> Iterator[Index]:
        """For a `for` statement, whose body is written once, or else up to `unroll` times."""
        if isinstance(count, int) and count <= unroll:
            yield from range(count)
            return
        counter = self.variable(0)
        with self.loop(count if isinstance(count, int) else runs) as leave_unless:
            leave_unless((index := counter.get()) < count)
            yield index
            counter.set(self.do(f"add nuw nsw {index}, 1", index.dtype))

    def windows(self, size: int, width: int, unroll: int = 1) -> Iterator[Index]:
        """The same over the starts of runs that cover `size`. The last may overlap another."""
        for number in self.range(-(-size // width), unroll):
            yield minimum(number * width, size - width)

    @contextmanager
    def _nested(self, runs: int) -> Iterator[list[str]]:
        outer = self.scope
        with self.inside(scope := Scope(outer, outer.depth + 1, outer.runs * runs)):
            yield scope.lines

    def _name(self) -> str:
        if (number := next(self._names)) > _MOST_INSTRUCTIONS:
            raise UnsupportedError("a program too long for a kernel")
        return f"%v{number}"
