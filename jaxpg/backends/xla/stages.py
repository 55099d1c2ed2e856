"""The XLA back end, for one kind of device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.interface import Backend, Mask
from jaxpg.backends.xla import (
    batching,
    convolutions,
    gradient,
    packing,
    rewritings,
    rollout,
    sequences,
    tiles,
)
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.sizes import size_in_bytes

_FEW_BYTES = 2**22  # of samples, on an accelerator


def discounted_sums(tuning: Tuning, terms: Array, discount: Array) -> Array:
    if tuning.on_cpu:
        return reference.discounted_sums(terms, discount)

    # A few large launches in place of one per step.
    def compose(later: Any, earlier: Any) -> tuple[Array, Array]:
        return reference.accumulate(later[0], *earlier), earlier[1] * later[1]

    discounts = discount if discount.ndim else jnp.full((len(terms), 1), discount)
    return lax.associative_scan(compose, (terms, discounts), reverse=True)[0]


def map_steps(
    tuning: Tuning,
    function: Callable[[PyTree], Array],
    samples: PyTree,
    mask: Mask | None = None,
    *,
    sparse: bool = False,
) -> Array:
    function = rewritings.faster(tuning, function)
    if mask is None:
        return reference.map_steps(function, samples)
    if not tuning.on_cpu and size_in_bytes(samples) <= _FEW_BYTES:
        return tiles.map_all_steps(function, samples, mask)
    if sparse:
        return tiles.map_few_steps(function, samples, mask)
    return tiles.map_steps(
        convolutions.with_small_tiles(tuning, function, samples), function, samples, mask
    )


def run_update(tuning: Tuning, update: Callable[[], Any], num_envs: int) -> Any:
    if not tuning.on_cpu:
        return update()
    # Under `vmap`, only a few members' trajectories exist at once, and stay in cache.
    return batching.in_groups(update, tuning.lanes // num_envs)


def backend(tuning: Tuning) -> Backend:
    return Backend(
        episodes=partial(rollout.episodes, tuning),
        episode_sums=partial(rollout.episode_sums, tuning),
        segment=partial(rollout.segment, tuning),
        discounted_sums=partial(discounted_sums, tuning),
        summed_gradient=partial(gradient.summed_gradient, tuning),
        map_steps=partial(map_steps, tuning),
        map_sequences=partial(sequences.map_sequences, tuning),
        sequence_gradient=partial(sequences.sequence_gradient, tuning),
        scan=reference.scan if tuning.on_cpu else packing.scan,
        run_update=partial(run_update, tuning),
        envs_at_once=tuning.lanes,
        samples_at_once=tuning.tile,
        sequences_at_once=tuning.sequences_at_once,
    )
