"""Evaluates a function of one environment with each scalar replaced by a vector of lanes.

This is `vmap`, except that the function's own small arrays are unrolled into their cells. What
remains is elementwise, which is all that a kernel can do. It is how an environment's physics runs
in one without being written again.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.lanes import cells, program
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Operation

# Every cell takes a register, and every operation on one takes an instruction.
_MOST_CELLS = 64


def _check(value: Any) -> None:
    if reason := cells.why_not_a_value(value, _MOST_CELLS):
        raise UnsupportedError(reason)


def _rule(elementwise: cells.Elementwise, operation: Operation, operands: Sequence[Any]) -> Any:
    if reason := cells.unsupported_reason(operation, _MOST_CELLS):
        raise UnsupportedError(reason)
    return cells.apply(operation, operands, elementwise, functools.partial(_rule, elementwise))


def scalars(tree: PyTree, like: PyTree) -> list[Array]:
    """One array per scalar of `like`, with the leading axes that `tree` adds. Flags become ints."""
    return [
        leaf[..., *index].astype(jnp.int32 if one.dtype == bool else one.dtype)
        for leaf, one in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True)
        for index in np.ndindex(one.shape)
    ]


def assembled(parts: Iterable[Array], like: PyTree) -> PyTree:
    """The inverse of `scalars`."""
    remaining = iter(parts)

    def leaf(one: Any) -> Array:
        stacked = jnp.stack(list(itertools.islice(remaining, one.size)), -1)
        return stacked.reshape(stacked.shape[:-1] + one.shape).astype(one.dtype)

    return jax.tree.map(leaf, like)


class Lanewise:
    """`function`, from and to pytrees, as a function from and to lists of `scalars`.

    `shared` lists the traced scalars that it closes over, which a kernel must be handed.
    """

    def __init__(
        self,
        elementwise: cells.Elementwise,
        function: Callable[..., tuple[PyTree, ...]],
        *example: PyTree,
    ) -> None:
        def of_scalars(*arguments: list[Array]) -> list[list[Array]]:
            self.results = function(*map(assembled, arguments, example))
            for leaf in jax.tree.leaves(self.results):
                _check(leaf)
            flat = [scalars(result, result) for result in self.results]
            self.results = jax.eval_shape(lambda: self.results)
            return flat

        for leaf in jax.tree.leaves(example):
            _check(leaf)
        arguments = jax.eval_shape(lambda *xs: [scalars(x, x) for x in xs], *example)
        self.example, self._arguments = example, arguments
        self._rule = functools.partial(_rule, elementwise)
        self._program = traced = program.trace(of_scalars, *arguments)
        self._inputs = jax.tree.unflatten(jax.tree.structure(arguments), traced.inputs)
        self._outputs = jax.tree.unflatten(jax.tree.structure(traced.result), traced.outputs)
        self._tracers = {
            slot: value
            for slot, value in traced.captured.items()
            if isinstance(value, jax.core.Tracer)
        }
        for tracer in self._tracers.values():
            _check(tracer)
        self.shared = lax.stop_gradient(scalars(self._tracers, self._tracers))

    def check(self) -> None:
        """Raise `UnsupportedError` unless every operation can be evaluated."""
        jax.eval_shape(
            functools.partial(self, range(len(self.results))), self.shared, *self._arguments
        )

    def __call__(
        self, results: Sequence[int], shared: Sequence[Any], *arguments: Sequence[Any]
    ) -> list[list[Any]]:
        """The results with these numbers. Trailing arguments that they do not need may be left."""
        remaining, given = iter(shared), {}
        for slot, like in sorted(self._tracers.items()):
            items = [next(remaining).astype(like.dtype) for _ in range(like.size)]
            given[slot] = cells.pack(items, like.shape)
        for slots, values in zip(self._inputs, arguments, strict=False):
            given |= {slot: cells.pack([value]) for slot, value in zip(slots, values, strict=True)}
        wanted, structure = jax.tree.flatten([self._outputs[number] for number in results])
        found = self._program.run(wanted, given, self._rule)
        leaves = (
            x.item() if cells.is_cells(x) else np.asarray(x, jax.typeof(x).dtype)[()] for x in found
        )
        return jax.tree.unflatten(structure, leaves)
