"""Keeps the few entries of one sample's small arrays apart, so that each is a vector under `vmap`.

XLA reduces a tiny last axis slowly, and on a CPU it branches for each entry of an array built from
scalars. Such an operation takes its arrays apart, and what follows works on the parts while it can.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpg.backends.lanes import cells
from jaxpg.backends.lanes.operations import Kind
from jaxpg.backends.lanes.program import Operation, Rewriting, Rule
from jaxpg.backends.xla.tuning import Tuning

MOST_CELLS = 8


def _is_worth_splitting(operation: Operation) -> bool:
    if operation.name in ("concatenate", "stack"):
        return all(like.size == 1 for like in operation.operands)
    return operation.kind in (Kind.REDUCTION, Kind.SEARCH, Kind.INDEXING)


def _joined(tuning: Tuning, value: Any) -> Any:
    if not cells.is_cells(value):
        return value
    if not tuning.on_cpu:
        return jnp.hstack(list(value.flat)).reshape(value.shape)
    first, *others = value.flat
    result = jnp.broadcast_to(first, value.size) if value.ndim else jnp.asarray(first)
    for place, cell in enumerate(others, 1):
        result = jnp.where(jnp.arange(value.size) == place, cell, result)
    return result.reshape(value.shape)


def kept_apart(tuning: Tuning, ordinary: Rule) -> Rewriting:
    """`ordinary` does the operations on single cells, and those that need whole arrays."""

    def on_one_cell(operation: Operation, *operands: Any) -> Any:
        if not (tuning.on_cpu and operation.results[0].ndim):
            return ordinary(operation, operands)[0]
        # Without this axis, LLVM unrolls a small batch's loop too early to vectorise it.
        return ordinary(operation, [lax.reshape(x, (1,)) for x in operands])[0].reshape(())

    def rule(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        if (
            (any(map(cells.is_cells, operands)) or _is_worth_splitting(operation))
            and operation.kind is not Kind.CALL  # which would lose its own derivative
            and not cells.unsupported_reason(operation, MOST_CELLS)
        ):
            return cells.apply(operation, operands, on_one_cell, rule)
        return ordinary(operation, [_joined(tuning, operand) for operand in operands])

    return Rewriting(rule, partial(_joined, tuning))
