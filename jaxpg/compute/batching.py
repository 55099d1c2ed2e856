"""Keeps early exits and cache-sized blocks working when a population is trained under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxpg.compute import hardware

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


def _grouped(function: Callable[..., Any], room: int) -> Callable[..., Any]:
    """`function` of flat arguments, whose `vmap` takes at most `room` members at a time."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], *args: Any) -> tuple[Any, Any]:
        count, width = hardware.even_split(size, room)
        axes = [0 if flag else None for flag in batched]

        def pick(index: jax.Array) -> list[Any]:
            return [arg[index] if flag else arg for arg, flag in zip(args, batched, strict=True)]

        if count == 1:
            results = _grouped(jax.vmap(function, axes), room // size)(*args)
        elif width == 1:
            results = lax.map(lambda member: wrapped(*pick(member)), jnp.arange(size))
        else:
            group = _grouped(jax.vmap(function, axes), 1)
            members = jnp.minimum(jnp.arange(count * width), size - 1).reshape(count, width)
            stacked = lax.map(lambda some: group(*pick(some)), members)
            results = [x.reshape(count * width, *x.shape[2:])[:size] for x in stacked]
        return results, [True] * len(results)

    return wrapped


def with_rule(
    thunk: Callable[[], Result],
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
    *,
    constant: bool = False,
) -> Result:
    """`thunk()`, through a `wrap` that gives a flat function its own rule for `vmap`."""
    closed, shapes = jax.make_jaxpr(thunk, return_shape=True)()
    # Custom rules cannot see through a closure, so its tracers become arguments.
    jaxpr = closed.jaxpr
    traced = [i for i, value in enumerate(closed.consts) if isinstance(value, jax.core.Tracer)]

    def plain(*args: Any) -> list[Any]:
        given = dict(zip(traced, args, strict=True))
        consts = [given.get(i, value) for i, value in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(jaxpr, consts)

    args = [closed.consts[i] for i in traced]
    if constant:
        args = [x if isinstance(x, jax.Ref) else lax.stop_gradient(x) for x in args]
    if jaxpr.effects:  # such as a sum over a named axis, which needs all members at once
        results = plain(*args)
    elif constant:
        results = wrap(plain)(*args)
    else:
        # `custom_vmap` has no reverse-mode derivative, so derivatives go around it.
        differentiable = jax.custom_jvp(wrap(plain))
        differentiable.defjvp(partial(jax.jvp, plain))
        results = differentiable(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def in_groups(thunk: Callable[[], Result], room: int, *, constant: bool = False) -> Result:
    """`thunk()`; under `vmap`, for `room` members at a time. A `constant` has no derivative."""
    return with_rule(thunk, partial(_grouped, room=room), constant=constant)
