"""Computes a costly reset only for the environments whose episodes have ended."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from jaxpg.backends.lanes import program
from jaxpg.backends.xla import batching, rewritings
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.envs import task

_COSTLY = 4000  # array entries that a reset computes


def _for_those_ended(
    at_once: int, reset: Callable[[Array], PyTree], ended: Array, otherwise: PyTree
) -> PyTree:
    """`reset` takes an environment's index."""
    size = len(ended)
    (queue,) = jnp.nonzero(ended, size=size + at_once, fill_value=size)

    def restart_some(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        some = lax.dynamic_slice_in_dim(queue, carry[0], at_once)
        pairs = carry[1], jax.vmap(reset)(some)
        return carry[0] + at_once, jax.tree.map(lambda x, y: x.at[some].set(y, mode="drop"), *pairs)

    def unfinished(carry: tuple[Array, PyTree]) -> Array:
        return batching.in_any_member(carry[0] < ended.sum())

    return lax.while_loop(unfinished, restart_some, (jnp.int32(0), otherwise))[1]


def restart(
    tuning: Tuning, ended: Array, reset: Callable[[Array], PyTree], key: Array, otherwise: PyTree
) -> PyTree:
    traced = program.trace(reset, key)
    if traced.has_effects or traced.work() < _COSTLY:
        return task.restart(ended, reset, key, otherwise)
    # A custom rule cannot see through a closure, so its tracers become arguments.
    tracers = {slot: x for slot, x in traced.captured.items() if isinstance(x, jax.core.Tracer)}
    slots = [*tracers, *traced.inputs]
    reset_from = partial(traced.call, slots, rewriting=rewritings.FUSED_THREEFRY)

    @custom_vmap
    def lazily(ended: Array, inputs: list[Array], otherwise: PyTree) -> PyTree:
        return task.restart(ended, reset_from, inputs, otherwise)

    @lazily.def_vmap
    def rule(size: int, batched: Any, *args: PyTree) -> tuple[PyTree, PyTree]:
        def for_each(is_batched: bool, x: Array) -> Array:
            return x if is_batched else jnp.broadcast_to(x, (size, *x.shape))

        def reset_at(index: Array) -> PyTree:
            return reset_from(
                [x[index] if b else x for b, x in zip(batched[1], args[1], strict=True)]
            )

        ended, otherwise = (jax.tree.map(for_each, batched[i], args[i]) for i in (0, 2))
        at_once = -(-size // tuning.restart_share)
        restarted = _for_those_ended(at_once, reset_at, ended, otherwise)
        return restarted, jax.tree.map(lambda _: True, restarted)

    return lazily(ended, [*tracers.values(), key], otherwise)
