"""A compiled kernel as an operation of JAX's, with its rules for `vmap` and for derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxpg.backends.cpu.compiler import Module
from jaxpg.backends.lanes.program import differentiable_as


@dataclass(frozen=True)
class Compiled:
    name: str
    results: tuple[jax.ShapeDtypeStruct, ...]
    module: Module = field(compare=False)
    work: int  # about how many instructions it runs
    plain: Callable[..., list[Any]] = field(compare=False)  # the same function in ordinary JAX

    def __repr__(self) -> str:
        return self.name


# Every operand has a first axis: one entry for each member of a population, or one for them all.
_call = Primitive("jaxpg_native")
_call.multiple_results = True


def _members(operands: Sequence[Any]) -> int:
    return next((x.shape[0] for x in operands if x.shape[0] != 1), 1)


@_call.def_abstract_eval
def _shapes(*operands: Any, kernel: Compiled) -> list[Any]:
    return [jax.core.ShapedArray((_members(operands), *x.shape), x.dtype) for x in kernel.results]


_jitted = jax.jit(_call.bind, static_argnames="kernel")


@_call.def_impl
def _at_once(*operands: Any, kernel: Compiled) -> Any:
    with jax.disable_jit(False):
        return _jitted(*operands, kernel=kernel)


def _batched(operands: Sequence[Any], axes: Sequence[Any], kernel: Compiled) -> Any:
    """More members, whose tasks share the threads."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    fronted = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    members = size, next((x.shape[1] for x in fronted if x.shape[1] != 1), 1)

    def merged(x: Any) -> Any:
        whole = x if x.shape[:2] == (1, 1) else jnp.broadcast_to(x, members + x.shape[2:])
        return lax.collapse(whole, 0, 2)

    results = _call.bind(*map(merged, fronted), kernel=kernel)
    return [x.reshape(members + x.shape[1:]) for x in results], [0] * len(results)


def _plainly(*operands: Any, kernel: Compiled) -> list[Any]:
    members = _members(operands)
    return jax.vmap(kernel.plain)(*(jnp.broadcast_to(x, (members, *x.shape[1:])) for x in operands))


def _lowered_for_cpu(context: Any, *operands: Any, kernel: Compiled) -> Any:
    if context.module_context.lowering_parameters.for_export:  # it must run without jaxpg
        return mlir.lower_fun(_plainly)(context, *operands, kernel=kernel)
    kernel.module.wait()
    return jax.ffi.ffi_lowering(kernel.name)(context, *operands)


batching.primitive_batchers[_call] = _batched
mlir.register_lowering(_call, mlir.lower_fun(_plainly))
mlir.register_lowering(_call, _lowered_for_cpu, platform="cpu")


def call(kernel: Compiled, *operands: Any) -> list[Any]:
    def natively(*operands: Any) -> list[Any]:
        return [x[0] for x in _call.bind(*(x[None] for x in operands), kernel=kernel)]

    return differentiable_as(kernel.plain, natively)(*operands)
