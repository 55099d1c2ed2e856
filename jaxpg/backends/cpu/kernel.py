"""A kernel while it is written: its operands, its results, and the functions that it runs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg.backends.cpu import compiler, primitive, threads
from jaxpg.backends.cpu.arrays import Stored, dtype_in_code
from jaxpg.backends.cpu.code import Code, Pointer
from jaxpg.backends.cpu.ffi import Frame
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.traced import with_axes
from jaxpg.backends.cpu.vectors import BOOL, BYTE, INT, KEY, LONG, Vector
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.sizes import size_in_bytes

_WORK = "internal i64 @work(ptr %frame, i64 %member, i64 %shard, ptr noalias %scratch, ptr %sums)"
_FINISH = "internal void @finish(ptr %frame, i64 %member, ptr %sums)"
_ATTRIBUTES = (
    'nounwind "denormal-fp-math"="preserve-sign,preserve-sign"'  # as on XLA's threads
    ' "min-legal-vector-width"="512" "prefer-vector-width"="512"'  # or some processors use half
)
_PAGE, _HUGE_PAGE, _USE_HUGE_PAGES = 2**12, 2**21, 14
_ALWAYS_FRESH = 2**25  # bytes; the C library keeps smaller blocks, and uses them again


def _is_key(x: Any) -> bool:
    return dtype_in_code(x.dtype) == KEY


def _as_words(x: Any, like: Any) -> Any:
    return jax.random.key_data(x) if _is_key(like) else jnp.asarray(x, like.dtype)


def _as_given(words: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32") if _is_key(like) else words


def _shape_as_words(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*like.shape, 2), jnp.uint32) if _is_key(like) else like


class Kernel:
    """`work` runs once for each shard of each member. `finish` then runs once for each member."""

    def __init__(self, machine: Machine, lanes: int, operands: PyTree, results: PyTree) -> None:
        self.work, self.finish = Code(machine, lanes), Code(machine)
        self.shard = Vector(self.work, "%shard", LONG)
        self._operands, self._results = jax.tree.map(jnp.asarray, operands), with_axes(results)
        for like in map(jax.typeof, jax.tree.leaves(self._operands)):
            if any(like.sharding.spec) or like.manual_axis_type.varying:
                raise UnsupportedError("an array whose type says how it is split over devices")
        for like in jax.tree.leaves((self._operands, results)):
            if like.size >= 2**31:
                raise UnsupportedError(f"an array of shape {like.shape}")
        if not jax.tree.leaves(results):
            raise UnsupportedError("nothing to compute")
        if size_in_bytes(jax.tree.map(_shape_as_words, self._results)) >= _ALWAYS_FRESH:
            jax.tree.map(self._ask_for_huge_pages, self.results(self.work), self._results)

    def _ask_for_huge_pages(self, result: Pointer, like: Any) -> None:
        """As NumPy does. Fresh memory costs a fault per page, which can outweigh all the rest."""
        if (size := like.size * result.dtype.itemsize) >= 2 * _HUGE_PAGE:
            with self.work.when(self.shard == 0, rarely=True):
                start = (result.address() | _PAGE - 1) + 1
                advice = self.work.constant(_USE_HUGE_PAGES)
                self.work.call("@madvise", INT, 1, start, start.like(size - _PAGE), advice)

    def _pointers(self, code: Code, side: str, tree: PyTree) -> PyTree:
        frame, member = Frame(Pointer(code, "%frame")), Vector(code, "%member", LONG)

        def pointer(number: int, like: Any) -> Pointer:
            dtype = dtype_in_code(like.dtype)
            return frame.array(side, number, member, BYTE if dtype == BOOL else dtype, like.size)

        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [pointer(*pair) for pair in enumerate(leaves)])

    def operands(self) -> PyTree:
        return self._pointers(self.work, "arguments", self._operands)

    def results(self, code: Code) -> PyTree:
        return self._pointers(code, "results", self._results)

    def in_memory(self, pointers: PyTree, operands: PyTree) -> PyTree:
        """Operands that are the same in every lane."""
        return jax.tree.map(
            lambda pointer, x: Stored(self.work, jax.typeof(x), False, pointer), pointers, operands
        )

    def _source(self, shards: int, shard_bytes: int) -> str:
        work, finish, handler = self.work, self.finish, Code(self.work.machine)
        numbers = shards, shard_bytes, work.scratch_bytes, work.work
        fields = ", ".join(["ptr @work", "ptr @finish", *(f"i64 {n}" for n in numbers)])
        operands = Pointer(handler, "%frame"), Pointer(handler, "@description")
        error = handler.call(threads.RUN, LONG, 1, *operands)
        return "\n".join([
            f"@description = internal constant {{ptr, ptr, i64, i64, i64, i64}} {{{fields}}}",
            *(work.declarations | finish.declarations | handler.declarations).values(),
            work.definition(f"{_WORK} {_ATTRIBUTES}", "ret i64 0"),
            finish.definition(f"{_FINISH} {_ATTRIBUTES}"),
            handler.definition(f"i64 {compiler.HANDLER}(ptr %frame)", f"ret {error}"),
        ])  # fmt: skip

    def run(self, plain: Callable[..., PyTree], shards: int, shard_bytes: int = 0) -> PyTree:
        """`plain` is the same function of the operands. Derivatives and exports go through that."""
        given, structure = jax.tree.flatten(self._operands)
        likes, wanted, code = with_axes(given), jax.tree.leaves(self._results), self.work

        def of_words(*words: Any) -> list[Any]:
            results = plain(*jax.tree.unflatten(structure, map(_as_given, words, likes)))
            return list(map(_as_words, jax.tree.leaves(results), wanted))

        module = compiler.Module(code.machine, self._source(shards, shard_bytes), code.lanes == 1)
        module.start()
        shapes = tuple(map(_shape_as_words, wanted))
        compiled = primitive.Compiled(module.name, shapes, module, code.work * shards, of_words)
        words = primitive.call(compiled, *map(_as_words, given, likes))
        return jax.tree.unflatten(jax.tree.structure(self._results), map(_as_given, words, wanted))
