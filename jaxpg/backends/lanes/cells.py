"""Operations on small arrays that have been taken apart into their cells.

What remains is elementwise. It fuses with its neighbours, and a kernel can keep it in registers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.backends.lanes import program, unrolled
from jaxpg.backends.lanes.operations import OPERATIONS, Kind
from jaxpg.backends.lanes.program import Operation, Rule

Cells = np.ndarray  # of objects: each a scalar, or a vector with one lane per sample
# How a back end does an elementwise operation, to one cell of each operand.
Elementwise = Callable[..., Any]


def pack(items: Sequence[Any], shape: tuple[int, ...] = ()) -> Cells:
    return np.fromiter(items, object, len(items)).reshape(shape)


def is_cells(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def as_cells(value: Any, like: Any) -> Cells:
    if is_cells(value):
        return value
    if not isinstance(value, jax.core.Tracer):
        value = np.asarray(value, like.dtype)
    return pack([value[index] for index in np.ndindex(like.shape)], like.shape)


def why_not_a_value(like: Any, most_cells: int) -> str | None:
    if getattr(like, "dtype", None) not in (jnp.float32, jnp.int32, jnp.bool_):
        return f"values of type {getattr(like, 'dtype', like)}"
    if not 0 < like.size <= most_cells:
        return f"an array of shape {like.shape}, which does not fit registers"
    return None


def unsupported_reason(operation: Operation, most_cells: int) -> str | None:
    for like in (*operation.operands, *operation.results):
        if reason := why_not_a_value(like, most_cells):
            return reason
    dtype = (operation.operands or operation.results)[-1].dtype
    if operation.kind is None or dtype.kind not in OPERATIONS[operation.name].in_lanes:
        return f"the operation {operation.name} on {dtype}"
    return None


def _map(function: Callable[..., Any], *operands: Cells) -> Cells:
    operands = np.broadcast_arrays(*operands)
    groups = zip(*(operand.flat for operand in operands), strict=True)
    return pack([function(*group) for group in groups], operands[0].shape)


def _broadcast(x: Cells, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Cells:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(x: Cells, *, start_indices: Any, limit_indices: Any, strides: Any) -> Cells:
    window: Any = map(slice, start_indices, limit_indices, strides or [None] * x.ndim)
    return x[..., *window]


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Cells:
    return pack(list(np.indices(shape, dtype)[dimension].ravel()), shape)


def _reshape(x: Cells, *, new_sizes: Any, dimensions: Any, **_: Any) -> Cells:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _pad(x: Cells, filling: Cells, *, padding_config: Any) -> Cells:
    for axis, (low, high, interior) in enumerate(padding_config):
        size, step = x.shape[axis], interior + 1
        source, gap = np.divmod(np.arange(-low, (size - 1) * step + 1 + high), step)
        places = np.where((gap == 0) & (source >= 0) & (source < size), source, size)
        extra = np.broadcast_to(filling, x.take([0], axis).shape)
        x = np.concatenate([x, extra], axis).take(places, axis)
    return x


def _unstack(x: Cells, *, axis: int) -> list[Cells]:
    return [part.squeeze(axis) for part in np.split(x, x.shape[axis], axis)]


_LAYOUTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": _unstack,
}


def apply(
    operation: Operation, operands: Sequence[Any], elementwise: Elementwise, rule: Rule
) -> list[Cells]:
    """One supported operation. If it stands for several simpler ones, `rule` does those."""
    cells = [as_cells(*pair) for pair in zip(operands, operation.operands, strict=True)]
    if operation.kind is Kind.ELEMENTWISE:
        return [_map(partial(elementwise, operation), *cells)]
    if operation.kind is Kind.LAYOUT:
        results = _LAYOUTS[operation.name](*cells, **operation.params)
        return results if isinstance(results, list) else [results]
    is_call = operation.kind is Kind.CALL
    simpler = operation.body() if is_call else partial(unrolled.FORMS[operation.name], operation)
    inner = program.trace(simpler, *operation.operands)
    results = inner.run(inner.outputs, dict(zip(inner.inputs, cells, strict=True)), rule)
    return [as_cells(*pair) for pair in zip(results, operation.results, strict=True)]
