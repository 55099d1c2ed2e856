"""Turns a traced program into code, one operation at a time."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxpg.backends.cpu import (
    arrays,
    control,
    convolutions,
    elementwise,
    indexing,
    layouts,
    products,
    randomness,
    reductions,
    triangles,
)
from jaxpg.backends.cpu.arrays import Array, Place
from jaxpg.backends.cpu.code import Code
from jaxpg.backends.cpu.vectors import Vector
from jaxpg.backends.lanes.operations import Kind, UnsupportedError
from jaxpg.backends.lanes.program import Operation, Program, Slot

_MOST_WRITTEN_IN = 64  # entries of a constant that become part of the code
_MOST_ENTRIES = 2**24

_RULES = indexing.RULES | layouts.RULES | randomness.RULES | reductions.RULES | triangles.RULES
_RULES |= {"conv_general_dilated": convolutions.convolve, "dot_general": products.dot}


def argument_slots(program: Program) -> list[Slot]:
    """What it closes over that must be handed to the kernel."""
    return [
        slot
        for slot, value in program.captured.items()
        if isinstance(value, jax.Array) or np.size(value) > _MOST_WRITTEN_IN
    ]


def run(code: Code, program: Program, given: Mapping[Slot, Array]) -> list[Array]:
    """The program's outputs. Its inputs and its arguments are given."""
    readers = Counter(slot for x in program.instructions for slot in x.inputs)
    readers.update(program.outputs)
    values: dict[Slot, Array] = {}

    def define(slot: Slot, array: Array) -> None:
        values[slot] = (array.shared() if readers[slot] > 1 else array).shortened()

    def read(slot: Slot, like: Any) -> Array:
        if slot not in values:
            value = program.literals[slot] if slot in program.literals else program.captured[slot]
            dtype = arrays.dtype_in_code(like.dtype)
            values[slot] = arrays.constant(code, np.asarray(value, dtype))
        return values[slot]

    for slot, array in given.items():
        if readers[slot]:
            define(slot, array)
    for operation, inputs, outputs in program.instructions:
        _check(operation)
        results = _apply(code, operation, list(map(read, inputs, operation.operands)))
        results = [results] if isinstance(results, Array) else results
        for slot, array in zip(outputs, results, strict=True):
            define(slot, array)
    return list(map(read, program.outputs, jax.tree.leaves(program.result)))


def _check(operation: Operation) -> None:
    if operation.kind is None:
        raise UnsupportedError(f"the operation {operation.name}")
    for like in (*operation.operands, *operation.results):
        arrays.dtype_in_code(like.dtype)
        if like.size > _MOST_ENTRIES:
            raise UnsupportedError(f"an array of shape {like.shape}")


def _with_an_empty_array(code: Code, operation: Operation, operands: list[Array]) -> Any:
    """As `roll` makes them, a scatter to one fixed window, or a simulator with no contacts."""
    name, params = operation.name, operation.params
    if name in ("dot_general", "reduce_sum") or not any(like.size for like in operation.results):
        return [_zeros(code, like) for like in operation.results]
    if name == "concatenate":
        return _RULES[name](*(x for x in operands if x.size), **params)
    if name.startswith("scatter") and operands[2].size:
        return _RULES[name](*operands, **params)
    raise UnsupportedError(f"the operation {name} on an empty array")


def _takes(rule: Callable[..., Any], operands: list[Array], params: dict[str, Any]) -> bool:
    """A later JAX may give an operation a parameter that the rule knows nothing of."""
    try:
        return bool(inspect.signature(rule).bind(*operands, **params))
    except TypeError:
        return False


def _apply(code: Code, operation: Operation, operands: list[Array]) -> Any:
    name, params = operation.name, operation.params
    if name == "scatter" and params["update_jaxpr"]:
        raise UnsupportedError("a scatter that applies a function")
    if name == "device_put":
        return operands
    if name == "empty":
        return _zeros(code, operation.results[0])
    holds_programs = operation.kind in (Kind.CALL, Kind.CONTROL)
    if not (holds_programs or all(x.size for x in (*operation.operands, *operation.results))):
        return _with_an_empty_array(code, operation, operands)
    if name in elementwise.FUNCTIONS:
        return _elementwise(operation, operands)
    if name == "iota":
        return _iota(code, operation.results[0], params["dimension"])
    if name in _RULES and _takes(_RULES[name], operands, params):
        return _RULES[name](*operands, **params)
    if name in control.RULES:
        return control.RULES[name](
            partial(_call, code), code, operation, [x.shared() for x in operands]
        )
    if operation.kind is Kind.CALL:
        return _call(code, operation.programs()[0], operands)
    raise UnsupportedError(f"the operation {name}")


def _elementwise(operation: Operation, operands: list[Array]) -> Array:
    name, like = operation.name, operation.results[0]
    changes_type = operation.params.get("out_dtype") not in (None, operands[0].dtype)
    if changes_type or (name == "bitcast_convert_type" and like.shape != operands[0].shape):
        raise UnsupportedError(f"the operation {name} from {operands[0].dtype} to {like.dtype}")
    params = {key: x for key, x in operation.params.items() if key in elementwise.PARAMETERS}
    function = partial(elementwise.FUNCTIONS[name], **params)

    def recipe(place: Place) -> Vector:
        return function(*(x[place[: len(x.shape)]] for x in operands))

    sources = [x.kept() if x.size < like.size else x for x in operands]
    return Array(operands[0].code, like, recipe, sources, 1 if name in elementwise.CHEAP else 10)


def _zeros(code: Code, like: Any) -> Array:
    return Array(code, like, lambda _: code.constant(0, arrays.dtype_in_code(like.dtype)))


def _iota(code: Code, like: Any, axis: int) -> Array:
    return Array(code, like, lambda place: code.constant(0).like(place[axis]).astype(like.dtype))


def _call(code: Code, program: Program, operands: Sequence[Array]) -> list[Array]:
    if argument_slots(program):
        raise UnsupportedError("a nested function with arrays of its own")
    return run(code, program, dict(zip(program.inputs, operands, strict=True)))
