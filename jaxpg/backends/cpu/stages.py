"""The native back end's stages. Each raises `UnsupportedError` for what it cannot compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.cpu import batches
from jaxpg.backends.cpu.kernel import Traced, without_axes
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.interface import Backend, Mask, Objective, Playable
from jaxpg.streams import Seed, Seeds


def _step(player: Playable, position: Any, seed: Seed, time: Array) -> tuple[Any, PyTree]:
    # Only the entries of the block that this step takes are ever computed.
    block, offset = lax.div(time, player.block_steps), lax.rem(time, player.block_steps)
    pick = partial(lax.dynamic_index_in_dim, index=offset, keepdims=False, allow_negative_indices=False)
    return reference.step(player, position, jax.tree.map(pick, player.draws(seed, block)))


def _play(machine: Machine, player: Playable, start: Any, finish: Any, first: Any, steps: int) -> Any:
    def step(carry: tuple[Any, Seed], time: Array, _: None) -> Any:
        position, record = _step(player, *carry, time)
        return (position, carry[1]), record, position.alive

    return batches.stepped(machine, start, step, finish, first, steps)


def episodes(machine: Machine, player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    return lax.stop_gradient(_play(machine, player, lambda seed: (player.start(seed), seed), lambda _: None, seeds, horizon)[1])


def segment(machine: Machine, player: Playable, positions: Any, seeds: Seeds) -> tuple[Any, PyTree]:
    return lax.stop_gradient(_play(machine, player, lambda x: x, lambda x: x[0], (positions, seeds), player.block_steps))


def episode_sums(
    machine: Machine, player: Playable, seeds: Seeds, max_steps: Any, term: Callable[[Any], Array]
) -> Array:
    def start(seed: Seed) -> Any:
        return player.start(seed), seed, jnp.zeros(())

    def step(carry: tuple[Any, Seed, Array], time: Array, _: None) -> Any:
        position, record = _step(player, *carry[:2], time)
        total = carry[2] + jnp.where(time < max_steps, term(record), 0)
        return (position, carry[1], total), None, position.alive & (time + 1 < max_steps)

    return lax.stop_gradient(batches.stepped(machine, start, step, lambda x: x[2], seeds, None)[0])


def discounted_sums(machine: Machine, terms: Array, discount: Array) -> Array:
    per_step = jnp.broadcast_to(discount, terms.shape) if discount.ndim else None

    def step(later: Array, _: Array, now: tuple[Array, Array | None]) -> Any:
        total = reference.accumulate(later, now[0], discount if now[1] is None else now[1])
        return total, total, True

    series: Any = {"inputs": (terms, per_step), "reverse": True}
    return batches.stepped(machine, jnp.zeros_like, step, lambda _: None, terms[0], len(terms), **series)[1]


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(jnp.asarray(x), 0, 2), tree)


def summed_gradient(
    machine: Machine, xla: Backend, objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    def of_sample(sample: PyTree, counts: Array) -> tuple[PyTree, PyTree]:
        def masked(params: PyTree) -> tuple[Array, PyTree]:
            return jax.tree.map(lambda x: jnp.where(counts, x, 0).sum(), objective(params, sample))

        return jax.grad(masked, has_aux=True)(params)

    flat = _flat(samples)
    traced = Traced(of_sample, without_axes(flat, 1), jax.ShapeDtypeStruct((), bool))
    return batches.summed(machine, traced, flat, _flat(mask), None)


def map_steps(
    machine: Machine, function: Callable[[PyTree], Array], samples: PyTree, mask: Mask | None = None, *, sparse: bool = False
) -> Array:
    values = batches.mapped(machine, function, _flat(samples), _flat(mask))
    values = values.reshape(jax.tree.leaves(samples)[0].shape[:2])
    return values if mask is None else jnp.where(mask, values, 0.0)


def backend(machine, xla):
    from dataclasses import replace
    return replace(xla, run_update=reference.run_update, summed_gradient=partial(summed_gradient, machine, xla), **{f.__name__: partial(f, machine) for f in (episodes, segment, episode_sums, discounted_sums, map_steps)})
