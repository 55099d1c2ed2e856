"""Rollouts in one kernel: the policy, the random numbers and the environment, step after step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.steps import Loop, stepped
from jaxpg.backends.interface import Playable
from jaxpg.streams import Seed, Seeds


def _step(player: Playable, position: Any, seed: Seed, time: Array) -> tuple[Any, PyTree]:
    # Of the block's draws, only the entries that this step takes are ever computed.
    block, offset = (split(time, jnp.int32(player.block_steps)) for split in (lax.div, lax.rem))
    pick = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    draw = jax.tree.map(lambda x: pick(x, offset), player.draws(seed, block))
    return reference.step(player, position, draw)


def _recorded_step(player: Playable, carry: tuple[Any, Seed], time: Array, _: None) -> Any:
    position, record = _step(player, *carry, time)
    return (position, carry[1]), record, position.alive


def episodes(machine: Machine, player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    loop = Loop(lambda x: (player.start(x), x), partial(_recorded_step, player), lambda _: None)
    return stepped(machine, loop, seeds, horizon, constant=True)[1]


def segment(machine: Machine, player: Playable, positions: Any, seeds: Seeds) -> tuple[Any, PyTree]:
    loop = Loop(lambda carry: carry, partial(_recorded_step, player), lambda carry: carry[0])
    return stepped(machine, loop, (positions, seeds), player.block_steps, constant=True)


def episode_sums(
    machine: Machine, player: Playable, seeds: Seeds, max_steps: Any, term: Callable[[Any], Array]
) -> Array:
    def step(carry: tuple[Any, Seed, Array], time: Array, _: None) -> Any:
        position, record = _step(player, *carry[:2], time)
        total = carry[2] + jnp.where(time < max_steps, term(record), 0)
        return (position, carry[1], total), None, position.alive & (time + 1 < max_steps)

    loop = Loop(lambda seed: (player.start(seed), seed, jnp.zeros(())), step, lambda x: x[2])
    return stepped(machine, loop, seeds, None, constant=True)[0]
