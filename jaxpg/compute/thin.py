"""Faster forms of matrix products in which one side is only a few numbers wide.

A policy's first and last layers are usually such products. As library calls they waste most of
a matrix unit and split the work around them into separate passes; as broadcasts they fuse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxpg.compute import hardware, program

_THIN = 8


@jax.custom_jvp
def from_few(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    """`vector @ matrix` for a short vector."""
    return sum((vector[i] * matrix[i] for i in range(1, len(vector))), vector[0] * matrix[0])


@from_few.defjvp
def _from_few_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The matrix's gradient sums over a batch, which a real product does best.
    (vector, matrix), (vector_dot, matrix_dot) = primals, tangents
    return from_few(vector, matrix), vector_dot @ matrix + vector @ matrix_dot


def to_few(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    """`vector @ matrix` for a matrix of few columns."""
    if hardware.on_cpu():
        return jnp.stack([vector @ column for column in matrix.T])
    return jnp.stack([(vector * column).sum() for column in matrix.T])


def _rule(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if equation.primitive is core.primitives.dot_general_p:
        shapes: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
        vector, matrix, result = shapes
        is_dense_layer = (
            equation.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
            and (vector.ndim, matrix.ndim) == (1, 2)
            and vector.dtype == matrix.dtype == result.dtype
            and result.dtype in (jnp.float32, jnp.float64)  # a product sums narrower ones wider
            and matrix.size > 0
        )
        if is_dense_layer and matrix.shape[0] <= _THIN:
            return [from_few(*operands)]
        if is_dense_layer and matrix.shape[1] <= _THIN // 2:
            return [to_few(*operands)]
    return program.bind(equation, operands)


def with_thin_layers(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` on one sample, with its thin dense layers rewritten."""
    return program.call_with(_rule, function, *args)
