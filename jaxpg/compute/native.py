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
from jax.extend import core

from jaxpg.compute import batching, hardware

Result = TypeVar("Result")

# XLA gives reductions, matrix products, sorts and scatters to libraries, which such a function
# cannot call. So only what is known to stay in generated code is allowed.
_GENERATED = frozenset(
    """
    abs add add_any and atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    convert_element_type copy cos custom_jvp_call custom_vmap_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp floor gather ge gt integer_pow iota jit le log log1p
    logistic lt max min mul ne neg not or pad pow random_bits random_split random_unwrap random_wrap
    rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub tanh
    transpose unstack xor
    """.split()  # noqa: SIM905
)
# Reductions, and so products of two vectors, stay there only while they are small.
_REDUCTIONS = frozenset(f"reduce_{kind}" for kind in ("and", "max", "min", "or", "prod", "sum"))
_MOST_REDUCED = 2048
_MOST_MULTIPLIED = 2**20  # larger products gain from running side by side on several threads


def _is_generated(equation: core.JaxprEqn) -> bool:
    sides: list[Any] = [variable.aval for variable in equation.invars]
    if equation.primitive.name in _REDUCTIONS:
        return sides[0].size <= _MOST_REDUCED
    if equation.primitive is core.primitives.dot_general_p:
        summed, batched = equation.params["dimension_numbers"]
        if batched[0] or len(summed[0]) != 1 or any(x.dtype != jnp.float32 for x in sides):
            return False
        vectors = [x.size == x.shape[axis] for x, (axis,) in zip(sides, summed, strict=True)]
        is_long_sum = all(vectors) and sides[0].size > _MOST_REDUCED
        return (
            any(vectors)
            and not is_long_sum
            and all(x.ndim <= 2 and x.size <= _MOST_MULTIPLIED for x in sides)
        )
    inner = (step for jaxpr in core.jaxprs_in_params(equation.params) for step in jaxpr.eqns)
    return equation.primitive.name in _GENERATED and all(map(_is_generated, inner))


def _as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    @custom_vmap
    def call(*args: Any) -> Any:
        traced = jax.make_jaxpr(function)(*args)
        run = core.jaxpr_as_fun(traced)
        if not (all(map(_is_generated, traced.eqns)) and all(x.size for x in args)):
            return run(*args)

        # XLA aborts if such a function leaves an argument unread. So each is read once more, and
        # a barrier keeps XLA from replacing any with a constant.
        def reading_everything(*args: Any) -> Any:
            return run(*args), [x[(0,) * x.ndim] for x in args]

        attributes = {"xla_cpu_small_call": "true", "inlineable": "false"}
        return xla_metadata_call(reading_everything, **attributes)(*lax.optimization_barrier(args))[
            0
        ]

    @call.def_vmap
    def rule(size: int, batched: list[bool], *args: Any) -> tuple[Any, Any]:
        # Batching can turn an allowed operation into another, so the choice is made again.
        results = _as_one_call(jax.vmap(function, [0 if x else None for x in batched]))(*args)
        return results, [True] * len(results)

    return call


def in_one_call(thunk: Callable[[], Result]) -> Result:
    """`thunk()`, as one native function if it can be."""
    return batching.with_rule(thunk, _as_one_call) if hardware.on_cpu() else thunk()
