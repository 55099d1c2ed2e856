"""Faster forms of matrix products in which one side is only a few numbers wide.

A policy's first and last layers are usually such products. As library calls they waste most of
a matrix unit and split the work around them into separate passes; as broadcasts they fuse.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.backends.lanes import cells
from jaxpg.backends.lanes.program import Operation
from jaxpg.backends.xla.tuning import Tuning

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


def to_few(tuning: Tuning, vector: jax.Array, matrix: jax.Array) -> jax.Array:
    """`vector @ matrix` for a matrix of few columns."""
    if tuning.on_cpu:
        return jnp.stack([vector @ column for column in matrix.T])
    return jnp.stack(_sums_by_column(vector, matrix))


def _sums_by_column(vector: jax.Array, matrix: jax.Array) -> list[jax.Array]:
    return [(vector * column).sum() for column in matrix.T]


def dense_layer(tuning: Tuning, operation: Operation, *operands: Any) -> Any:
    vector, matrix, result = *operation.operands, *operation.results
    is_dense_layer = (
        operation.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
        and (vector.ndim, matrix.ndim) == (1, 2)
        and vector.dtype == matrix.dtype == result.dtype
        and result.dtype in (jnp.float32, jnp.float64)  # a product sums narrower ones wider
        and matrix.size > 0
    )
    if is_dense_layer and matrix.shape[0] <= _THIN:
        return from_few(*operands)
    if is_dense_layer and matrix.shape[1] <= _THIN // 2:
        if tuning.on_cpu:
            return to_few(tuning, *operands)
        return cells.pack(_sums_by_column(*operands), result.shape)  # joining them takes a launch
    return None
