"""Keeps early exits and cache-sized blocks working when a population is trained under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.program import differentiable_as
from jaxpg.sizes import even_split

Result = TypeVar("Result")


@custom_vmap
def in_any_member(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds for any member.

    A loop or branch on a batched flag turns into selects over all that it carries. On this one
    it stays a loop or a branch, so its body must be harmless for members that do not need it.
    """
    return flag


@in_any_member.def_vmap
def _any_member_rule(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_member(flag.any()), False


def _grouped(function: Callable[..., Any], max_members: int) -> Callable[..., Any]:
    """`function` of flat arguments, whose `vmap` takes at most `max_members` members at a time."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], *args: Any) -> tuple[Any, Any]:
        count, width = even_split(size, max_members)
        axes = [0 if flag else None for flag in batched]

        def pick(index: jax.Array) -> list[Any]:
            return [arg[index] if flag else arg for arg, flag in zip(args, batched, strict=True)]

        if count == 1:
            results = _grouped(jax.vmap(function, axes), max_members // size)(*args)
        elif width == 1:
            results = lax.map(lambda member: wrapped(*pick(member)), jnp.arange(size))
        else:
            group = _grouped(jax.vmap(function, axes), 1)
            members = jnp.minimum(jnp.arange(count * width), size - 1).reshape(count, width)
            stacked = lax.map(lambda some: group(*pick(some)), members)
            results = [x.reshape(count * width, *x.shape[2:])[:size] for x in stacked]
        return results, [True] * len(results)

    return wrapped


def in_groups(thunk: Callable[[], Result], max_members: int, *, constant: bool = False) -> Result:
    """`thunk()`; under `vmap`, for `max_members` at a time.

    No derivative flows through a `constant`.
    """
    # Custom rules cannot see through a closure, so its tracers become arguments.
    plain, args, result, has_effects = program.opened(thunk)
    if constant:
        args = [x if isinstance(x, jax.Ref) else lax.stop_gradient(x) for x in args]
    if has_effects:  # such as a sum over a named axis, which needs all members at once
        function = plain
    elif constant:
        function = _grouped(plain, max_members)
    else:  # `custom_vmap` has no reverse mode
        function = differentiable_as(plain, _grouped(plain, max_members))
    return jax.tree.unflatten(jax.tree.structure(result), function(*args))
