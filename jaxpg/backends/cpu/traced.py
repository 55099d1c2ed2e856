"""A function of one sample, traced once, which can be written as code or run again in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxpg.backends.cpu import translation
from jaxpg.backends.cpu.arrays import Array
from jaxpg.backends.cpu.code import Code
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Operation, Program


def with_axes(tree: PyTree, *sizes: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape, x.dtype), tree)


def without_axes(tree: PyTree, *sizes: int) -> PyTree:
    """The shapes of one sample. A kernel trusts these sizes, so each array must begin with them."""

    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        like = jax.typeof(leaf)
        if like.shape[: len(sizes)] != sizes or 0 in sizes:
            raise UnsupportedError(f"a batch of {sizes} with an array of shape {like.shape}")
        return jax.ShapeDtypeStruct(like.shape[len(sizes) :], like.dtype, weak_type=like.weak_type)

    return jax.tree.map(one, tree)


def check_carry(before: PyTree, after: PyTree) -> None:
    if jax.tree.flatten(with_axes(before)) != jax.tree.flatten(with_axes(after)):
        raise UnsupportedError("a loop whose state changes its shape or type")


class Traced:
    """What it closed over is `shared` by all lanes, and is handed back to it at each use."""

    def __init__(self, traced: Program, shared_slots: list[int]) -> None:
        self.program, self.result = traced, traced.result
        self._slots = shared_slots + traced.inputs

    def _given(self, shared: Sequence[Any], inputs: PyTree) -> dict[int, Any]:
        return dict(zip(self._slots, [*shared, *jax.tree.leaves(inputs)], strict=True))

    def _shaped(self, leaves: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def in_code(self, code: Code, shared: Sequence[Array], *inputs: PyTree) -> PyTree:
        return self._shaped(translation.run(code, self.program, self._given(shared, inputs)))

    def in_jax(self, shared: Sequence[Any], *inputs: PyTree) -> PyTree:
        outputs, given = self.program.outputs, self._given(shared, inputs)
        return self._shaped(self.program.run(outputs, given, Operation.bind))

    def part(self, numbers: Sequence[int]) -> "Traced":
        """The function that gives only these leaves of the result, as a list."""
        shared = len(self._slots) - len(self.program.inputs)
        return Traced(self.program.part(numbers), self._slots[:shared])


def trace(function: Callable[..., Any], *example: PyTree) -> tuple[Traced, list[Any]]:
    """The function, and its `shared` arrays."""
    traced = program.trace(function, *example)
    if traced.has_effects:
        raise UnsupportedError("a side effect")
    slots = translation.argument_slots(traced)
    return Traced(traced, slots), [traced.captured.pop(slot) for slot in slots]
