"""A kernel while it is written: its operands, its results, and the functions that it runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg.backends.cpu import compiler, primitive, threads, translation
from jaxpg.backends.cpu.arrays import Array, Stored, dtype_in_code
from jaxpg.backends.cpu.code import BYTE, Code, Pointer, UnsupportedError
from jaxpg.backends.cpu.ffi import Frame
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.vectors import BOOL, INT, KEY, LONG, Vector
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.program import Operation

_WORK = "internal i64 @work(ptr %frame, i64 %member, i64 %shard, ptr noalias %scratch, ptr %sums)"
_FINISH = "internal void @finish(ptr %frame, i64 %member, ptr %sums)"
_ATTRIBUTES = " ".join([
    '"denormal-fp-math"="preserve-sign,preserve-sign"',  # as on XLA's threads
    '"min-legal-vector-width"="512" "prefer-vector-width"="512"',  # or some processors use half
    'nounwind "probe-stack"="inline-asm"',
])  # fmt: skip
_PAGE, _HUGE_PAGE, _USE_HUGE_PAGES = 2**12, 2**21, 14


def _is_key(x: Any) -> bool:
    return dtype_in_code(x.dtype) == KEY


def _as_words(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _as_given(words: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32") if _is_key(like) else words


def with_axes(tree: PyTree, *sizes: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape, x.dtype), tree)


def without_axes(tree: PyTree, count: int) -> PyTree:
    """The shapes of one sample."""
    likes = jax.tree.map(jax.typeof, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[count:], x.dtype, weak_type=x.weak_type), likes)


class Traced:
    """A function of one sample. What it closes over is the same in every lane."""

    def __init__(self, function: Callable[..., Any], *example: PyTree) -> None:
        self.program = program.trace(function, *example)
        self._arguments = translation.arguments(self.program)
        self.shared, self.result = list(self._arguments.values()), self.program.result
        if self.program.has_effects:
            raise UnsupportedError("a side effect")

    def _given(self, shared: Sequence[Any], inputs: PyTree) -> dict[int, Any]:
        slots = [*self._arguments, *self.program.inputs]
        return dict(zip(slots, [*shared, *jax.tree.leaves(inputs)], strict=True))

    def _shaped(self, leaves: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def in_code(self, code: Code, shared: Sequence[Array], *inputs: PyTree) -> PyTree:
        return self._shaped(translation.run(code, self.program, self._given(shared, inputs)))

    def part_in_code(self, code: Code, wanted: list[int], shared: Sequence[Array], *inputs: PyTree) -> list[Array]:
        """The leaves of its result with these numbers."""
        return translation.run(code, self.program.part(wanted), self._given(shared, inputs))

    def in_jax(self, shared: Sequence[Any], *inputs: PyTree) -> PyTree:
        outputs, given = self.program.outputs, self._given(shared, inputs)
        return self._shaped(self.program.run(outputs, given, Operation.bind))


class Kernel:
    """`work` runs once for each shard of each member. `finish` then runs once for each member."""

    def __init__(self, machine: Machine, lanes: int, operands: PyTree, results: PyTree) -> None:
        self.work, self.finish = Code(machine, lanes), Code(machine)
        self.shard = Vector(self.work, "%shard", LONG)
        self._operands, self._results = jax.tree.map(jnp.asarray, operands), results
        for like in map(jax.typeof, jax.tree.leaves(self._operands)):
            if any(like.sharding.spec) or like.manual_axis_type.varying:
                raise UnsupportedError("an array whose type says how it is split over devices")
        for like in jax.tree.leaves((self._operands, results)):
            dtype_in_code(like.dtype)
            if not 0 < like.size < 2**31:
                raise UnsupportedError(f"an array of shape {like.shape}")
        self._ask_for_huge_pages()

    def _ask_for_huge_pages(self) -> None:
        """As NumPy does. Fresh memory costs a fault per page, which can outweigh all the rest."""
        code = self.work
        for pointer, like in zip(*map(jax.tree.leaves, (self.results(code), self._results)), strict=True):
            if (size := like.size * pointer.dtype.itemsize) >= 2 * _HUGE_PAGE:
                with code.when(self.shard == 0, rarely=True):
                    start = (pointer.address() | _PAGE - 1) + 1
                    code.call("@madvise", INT, 1, start, start.like(size - _PAGE), code.constant(_USE_HUGE_PAGES))

    def _pointers(self, code: Code, side: str, tree: PyTree) -> PyTree:
        frame, member = Frame(Pointer(code, "%frame")), Vector(code, "%member", LONG)

        def pointer(number: int, like: Any) -> Pointer:
            dtype = BYTE if like.dtype == BOOL else dtype_in_code(like.dtype)
            return frame.array(side, number, member, dtype, math.prod(like.shape))

        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [pointer(*pair) for pair in enumerate(leaves)])

    def operands(self) -> PyTree:
        return self._pointers(self.work, "arguments", self._operands)

    def results(self, code: Code) -> PyTree:
        return self._pointers(code, "results", self._results)

    def in_memory(self, pointers: PyTree, operands: PyTree) -> PyTree:
        """Operands that are the same in every lane."""
        return jax.tree.map(lambda at, x: Stored(self.work, jax.typeof(x), False, at), pointers, operands)

    def source(self, shards: int, shard_bytes: int) -> str:
        numbers = shards, shard_bytes, self.work.scratch_bytes, self.work.work
        description = "{ptr, ptr, i64, i64, i64, i64} {ptr @work, ptr @finish, "
        handler = Code(self.work.machine)
        operands = Pointer(handler, "%frame"), Pointer(handler, "@description")
        error = handler.call(threads.RUN, LONG, 1, *operands)
        return "\n".join([
            f"@description = internal constant {description}{', '.join(f'i64 {n}' for n in numbers)}}}",
            *(self.work.declarations | self.finish.declarations | handler.declarations).values(),
            self.work.definition(f"{_WORK} {_ATTRIBUTES}", "ret i64 0"),
            self.finish.definition(f"{_FINISH} {_ATTRIBUTES}"),
            handler.definition(f"i64 {compiler.HANDLER}(ptr %frame)", f"ret {error}"),
        ])  # fmt: skip

    def run(self, plain: Callable[..., PyTree], shards: int, shard_bytes: int = 0) -> PyTree:
        """`plain` is the same function of the operands. Derivatives and exports go through that."""
        (given, structure), wanted = jax.tree.flatten(self._operands), jax.tree.leaves(self._results)
        likes = without_axes(given, 0)

        def of_words(*words: Any) -> list[Any]:
            results = plain(*jax.tree.unflatten(structure, map(_as_given, words, likes)))
            pairs = zip(jax.tree.leaves(results), wanted, strict=True)
            return [_as_words(x) if _is_key(like) else jnp.asarray(x, like.dtype) for x, like in pairs]

        name = compiler.start(self.work.machine, self.source(shards, shard_bytes), self.work.lanes == 1)
        shapes = tuple(jax.eval_shape(_as_words, x) if _is_key(x) else x for x in without_axes(wanted, 0))
        words = primitive.call(primitive.Compiled(name, shapes, self.work.work * shards, of_words), *map(_as_words, given))
        return jax.tree.unflatten(jax.tree.structure(self._results), map(_as_given, words, wanted))
