"""Compiles a stretch of small operations into one native function on a CPU.

XLA otherwise dispatches each operation by itself, and hands even those of a few microseconds to
other threads. In a loop over environment steps, that costs more than the arithmetic.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.scheduling_groups import xla_metadata_call

from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.operations import Kind
from jaxpg.backends.lanes.program import Operation
from jaxpg.backends.xla import batching
from jaxpg.backends.xla.tuning import Tuning

Result = TypeVar("Result")

# Reductions, and so products of two vectors, stay in generated code only while they are small.
_MOST_REDUCED = 2048
_MOST_MULTIPLIED = 2**20  # larger products gain from running side by side on several threads


def _is_small_product_with_a_vector(operation: Operation) -> bool:
    sides, (summed, batched) = operation.operands, operation.params["dimension_numbers"]
    if batched[0] or len(summed[0]) != 1 or any(x.dtype != jnp.float32 for x in sides):
        return False
    vectors = [x.size == x.shape[axis] for x, (axis,) in zip(sides, summed, strict=True)]
    is_long_sum = all(vectors) and sides[0].size > _MOST_REDUCED
    is_small = all(x.ndim <= 2 and x.size <= _MOST_MULTIPLIED for x in sides)
    return any(vectors) and is_small and not is_long_sum


def _is_generated(operation: Operation) -> bool:
    """XLA gives other operations to libraries, which such a function cannot call."""
    if operation.kind is Kind.REDUCTION:
        return operation.operands[0].size <= _MOST_REDUCED
    if operation.name == "dot_general":
        return _is_small_product_with_a_vector(operation)
    if operation.name in ("cond", "while") or operation.name.startswith("scatter"):
        return False
    return operation.kind not in (None, Kind.SEARCH, Kind.SEQUENCE, Kind.PRODUCT)


def _as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    @custom_vmap
    def call(*args: Any) -> Any:
        run, operations = program.staged(function, *args)
        if not (all(map(_is_generated, operations)) and all(x.size for x in args)):
            return run(*args)

        # XLA aborts if such a function leaves an argument unread. So each is read once more, and
        # a barrier keeps XLA from replacing any with a constant.
        def reading_everything(*args: Any) -> Any:
            return run(*args), [x[(0,) * x.ndim] for x in args]

        attributes = {"xla_cpu_small_call": "true", "inlineable": "false"}
        native = xla_metadata_call(reading_everything, **attributes)
        return native(*lax.optimization_barrier(args))[0]

    @call.def_vmap
    def rule(size: int, batched: list[bool], *args: Any) -> tuple[Any, Any]:
        # Batching can turn an allowed operation into another, so the choice is made again.
        results = _as_one_call(jax.vmap(function, [0 if x else None for x in batched]))(*args)
        return results, [True] * len(results)

    return call


def in_one_call(tuning: Tuning, thunk: Callable[[], Result]) -> Result:
    """`thunk()`, as one native function if it can be."""
    return batching.with_batching_rule(thunk, _as_one_call) if tuning.on_cpu else thunk()
