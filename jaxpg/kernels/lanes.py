"""Evaluates a function of one environment with each scalar replaced by a vector of lanes.

This is `vmap`, except that the function's own small arrays are unrolled into their cells. What
remains is elementwise, which is all that a kernel can do. It is how gymnax's physics runs in
one without being written again.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxpg.compute import program
from jaxpg.kernels import elementwise
from jaxpg.kernels.elementwise import UnsupportedError

Cells = np.ndarray  # of objects: each a vector of lanes, or a scalar that all lanes share

# Every cell takes a register, and every operation on one takes an instruction.
_MOST_CELLS = 64


def _check(value: Any) -> None:
    if value.dtype not in (jnp.float32, jnp.int32, jnp.bool_):
        raise UnsupportedError(f"values of type {value.dtype}")
    if value.size > _MOST_CELLS:
        raise UnsupportedError(f"an array of shape {value.shape}, too large for registers")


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


def _cells(items: Sequence[Any], shape: tuple[int, ...] = ()) -> Cells:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _is_cells(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _as_cells(value: Any, like: Any) -> Cells:
    if _is_cells(value):
        return value
    return _cells(list(np.asarray(value, like.dtype).ravel()), like.shape)


def _map(function: Callable[..., Any], *operands: Cells) -> Cells:
    operands = np.broadcast_arrays(*operands)
    groups = zip(*(operand.flat for operand in operands), strict=True)
    return _cells([function(*group) for group in groups], operands[0].shape)


def _broadcast(x: Cells, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Cells:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(x: Cells, *, start_indices: Any, limit_indices: Any, strides: Any) -> Cells:
    window: Any = map(slice, start_indices, limit_indices, strides or [None] * x.ndim)
    return x[..., *window]


def _dynamic_slice(x: Cells, *starts: Cells, slice_sizes: Any) -> Cells:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        chosen = x.take(range(size), axis)
        for offset in range(1, x.shape[axis] - size + 1):
            reached = _cells([start.item() >= offset])
            window = x.take(range(offset, offset + size), axis)
            chosen = _map(elementwise.where, reached, window, chosen)
        x = chosen
    return x


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Cells:
    return _cells(list(np.indices(shape, dtype)[dimension].ravel()), shape)


def _reduction(combine: Callable[[Any, Any], Any]) -> Callable[..., Cells]:
    def rule(x: Cells, *, axes: Any, **_: Any) -> Cells:
        for axis in sorted(axes, reverse=True):
            parts = (part.squeeze(axis) for part in np.split(x, x.shape[axis], axis))
            x = functools.reduce(functools.partial(_map, combine), parts)
        return x

    return rule


_ACROSS_CELLS: dict[str, Callable[..., Cells]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "dynamic_slice": _dynamic_slice,
    "iota": _iota,
    "reduce_and": _reduction(jnp.bitwise_and),
    "reduce_max": _reduction(jnp.maximum),
    "reduce_min": _reduction(jnp.minimum),
    "reduce_or": _reduction(jnp.bitwise_or),
    "reduce_prod": _reduction(jnp.multiply),
    "reduce_sum": _reduction(jnp.add),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions).reshape(new_sizes),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}


def _rule(equation: core.JaxprEqn, operands: list[Any]) -> list[Cells]:
    name, params = equation.primitive.name, equation.params
    inputs: list[Any] = [variable.aval for variable in equation.invars]
    for value in (*inputs, *(variable.aval for variable in equation.outvars)):
        _check(value)
    cells = [_as_cells(*pair) for pair in zip(operands, inputs, strict=True)]
    if name == "custom_jvp_call":  # no derivative is taken here
        inner = program.trace(core.jaxpr_as_fun(params["call_jaxpr"]), *inputs)
        return _run(inner, inner.outputs, dict(zip(inner.inputs, cells, strict=True)))
    if name == "unstack":
        axis = params["axis"]
        return [part.squeeze(axis) for part in np.split(cells[0], cells[0].shape[axis], axis)]
    if name in _ACROSS_CELLS:
        return [_ACROSS_CELLS[name](*cells, **params)]
    return [_map(elementwise.operation(equation), *cells)]


def _run(traced: program.Program, wanted: list[int], given: dict[int, Cells]) -> list[Cells]:
    results = traced.run(wanted, given, _rule)
    return [x if _is_cells(x) else _as_cells(x, jax.typeof(x)) for x in results]


class Lanewise:
    """`function`, from and to pytrees, as a function from and to lists of `scalars`.

    `shared` lists the traced scalars that it closes over, which a kernel must be handed.
    """

    def __init__(self, function: Callable[..., tuple[PyTree, ...]], *example: PyTree) -> None:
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
            given[slot] = _cells(items, like.shape)
        for slots, values in zip(self._inputs, arguments, strict=False):
            given |= {slot: _cells([value]) for slot, value in zip(slots, values, strict=True)}
        wanted, structure = jax.tree.flatten([self._outputs[number] for number in results])
        return jax.tree.unflatten(structure, [x.item() for x in _run(self._program, wanted, given)])
