"""Turns a function of one sample into a program of scalars, each a vector of lanes in a kernel.

This is `vmap`, except that the function's own small arrays are unrolled into their cells. What
remains is elementwise, or a dense network, which is all that a kernel can do. It is how an
environment's physics and a user's policy run in one without being written again.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.lanes import cells, dense, program
from jaxpg.backends.lanes.dense import Network, Weights
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Instruction, Operation, Program, Slot

# Every cell takes a register, and every operation on one takes an instruction.
_MOST_CELLS = 64
_MOST_OUTPUTS = 16  # of a network, each of which is a running sum


def scalars(tree: PyTree, like: PyTree) -> list[Array]:
    """One array per scalar of `like`, with the leading axes that `tree` adds."""
    return [
        leaf[..., *index].astype(one.dtype)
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


class Lanewise(NamedTuple):
    """A program of scalars, and what is the same in every lane, which a kernel must be handed."""

    program: Program
    arguments: list[list[Slot]]  # the `scalars` of each
    results: list[list[Slot]]
    result_shapes: list[PyTree]
    dtypes: dict[Slot, Any]
    shared: dict[Slot, Array]
    weights: dict[Network, Weights]

    def on_arrays(self, result: int, given: dict[Slot, Array]) -> PyTree:
        """One result, by XLA, from arrays of one shape in place of lanes. It needs no network."""
        shape = next(iter(given.values())).shape

        def rule(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
            return operation.bind([jnp.broadcast_to(x, shape) for x in operands])

        found = self.program.run(self.results[result], lax.stop_gradient(self.shared) | given, rule)
        return assembled((jnp.broadcast_to(x, shape) for x in found), self.result_shapes[result])


@dataclass(frozen=True)
class _Lanes:
    """A cell that differs from lane to lane."""

    slot: Slot


def _varies(value: Any) -> bool:
    return cells.is_cells(value) and any(isinstance(cell, _Lanes) for cell in value.flat)


def _whole(value: Any) -> Any:
    if not cells.is_cells(value):
        return value
    is_known = not any(isinstance(cell, Array) for cell in value.flat)
    return (np if is_known else jnp).array(value.tolist())


def _refuse(reason: str | None) -> None:
    if reason:
        raise UnsupportedError(reason)


class _Unrolling:
    """Records what differs from lane to lane. The rest is left to JAX, to compute once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.dtypes: dict[Slot, Any] = {}
        self.literals: dict[Slot, Any] = {}
        self.shared: dict[Slot, Array] = {}
        self.weights: dict[Network, Weights] = {}

    def new_slot(self, dtype: Any) -> Slot:
        self.dtypes[slot := len(self.dtypes)] = np.dtype(dtype)
        return slot

    def slot_of(self, cell: Any) -> Slot:
        if isinstance(cell, _Lanes):
            return cell.slot
        table = self.shared if isinstance(cell, Array) else self.literals
        table[slot := self.new_slot(cell.dtype)] = cell
        return slot

    def _record(self, operation: Any, operands: Iterable[Any], dtypes: list[Any]) -> list[_Lanes]:
        inputs, outputs = list(map(self.slot_of, operands)), list(map(self.new_slot, dtypes))
        self.instructions.append(Instruction(operation, inputs, outputs))
        return list(map(_Lanes, outputs))

    def _elementwise(self, operation: Operation, *operands: Any) -> Any:
        dtype = operation.results[0].dtype
        if any(isinstance(cell, _Lanes) for cell in operands):
            return self._record(operation, operands, [dtype])[0]
        if operation.name == "convert_element_type" and operands[0].dtype == dtype:
            return operands[0]
        return operation.bind(operands)[0]

    def _network(self, network: Network, features: Any, *weights: Any) -> list[cells.Cells]:
        self.weights[network] = layers = network.weights(list(map(_whole, weights)))
        for activation in network.activations:
            for instruction in activation.instructions:
                _refuse(cells.unsupported_reason(instruction.operation, sys.maxsize))
        if (outputs := layers[-1].shape[1]) > _MOST_OUTPUTS:
            raise UnsupportedError(
                f"a layer of {outputs} units, other than one of two plain hidden layers"
            )
        return [cells.pack(self._record(network, features, [np.float32] * outputs), (outputs,))]

    def rule(self, operation: Any, operands: Sequence[Any]) -> Sequence[Any]:
        if isinstance(operation, Network):
            return self._network(operation, *operands)
        reason = cells.unsupported_reason(operation, _MOST_CELLS)
        if any(map(_varies, operands)):
            _refuse(reason)
        elif reason or any(isinstance(operand, Array) for operand in operands):
            return operation.bind(list(map(_whole, operands)))
        return cells.apply(operation, operands, self._elementwise, self.rule)


def unrolled(function: Callable[..., tuple[PyTree, ...]], *example: PyTree) -> Lanewise:
    """Raises `UnsupportedError`, which names what a kernel could not do."""
    traced = program.trace(function, *example, values_only=True)
    if traced.has_effects:
        raise UnsupportedError("a side effect, such as a callback or a write to a ref")
    for like in jax.tree.leaves((example, traced.result)):
        _refuse(cells.why_not_a_value(like, _MOST_CELLS))

    def by_tree(slots: Iterable[Slot], trees: Sequence[PyTree]) -> list[list[Slot]]:
        remaining, sizes = iter(slots), (sum(x.size for x in jax.tree.leaves(t)) for t in trees)
        return [list(itertools.islice(remaining, size)) for size in sizes]

    record = _Unrolling()
    given = {
        slot: cells.pack([_Lanes(record.new_slot(x.dtype)) for _ in range(x.size)], x.shape)
        for slot, x in zip(traced.inputs, traced.input_shapes, strict=True)
    }
    inputs = list(record.dtypes)
    found = dense.with_networks(traced).run(traced.outputs, given, record.rule)
    results = map(cells.as_cells, found, jax.tree.leaves(traced.result))
    outputs = [record.slot_of(cell) for result in results for cell in result.flat]
    return Lanewise(
        Program(record.instructions, inputs, [], outputs, record.literals, {}, None, False),
        by_tree(inputs, example),
        by_tree(outputs, traced.result),
        list(traced.result),
        record.dtypes,
        record.shared,
        record.weights,
    )
