"""The closed-form gradient's one heavy sum, in one launch.

Each thread keeps a few hidden units' weights and running sums in registers, while samples
stream past. Gates are recomputed there, so no activation ever reaches memory.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, PyTree

from jaxpg.backends.gpu.launch import THREADS, Tile, launch, padded
from jaxpg.backends.interface import Backend, Mask, Objective
from jaxpg.backends.lanes.program import differentiable_as
from jaxpg.backends.xla import shallow
from jaxpg.backends.xla.gradient import closed_form, has_closed_form
from jaxpg.backends.xla.shallow import Moments, Shallow
from jaxpg.backends.xla.tuning import ACCELERATOR

_BLOCK_SAMPLES = 1280
_REGISTERS = 80  # for a thread's weights and sums
_UNROLL = 8


def _moments(inner: Array, features: Array, cotangents: Array, inside: Array) -> Moments:
    (inputs, hidden), outputs = inner.shape, cotangents.shape[1]
    units = max(1, 2 ** (_REGISTERS // (inputs * (outputs + 1))).bit_length() // 2)
    split = min(16, pl.next_power_of_2(pl.cdiv(hidden, units)))
    tile = Tile(THREADS // split, split * units, split)
    rows, chunk = tile.shape
    unroll = min(_UNROLL, 256 // rows)

    def gradient_kernel(*refs: Any) -> None:
        live_ref, inner_ref, feature_refs, cotangent_refs, (result_ref,) = refs
        block, mine = lax.axis_index("block"), pl.ds(lax.axis_index("chunk") * chunk, chunk)
        weights = [tile.load_units(inner_ref.at[i, mine]) for i in range(inputs)]

        def add_samples(number: Any, sums: list[Array]) -> list[Array]:
            some = pl.ds(block * _BLOCK_SAMPLES + number * rows, rows)
            xs, ds = (
                [tile.load_rows(r.at[some]) for r in rs] for rs in (feature_refs, cotangent_refs)
            )
            gates = jnp.where(tile.before_relu(weights, xs) > 0, 1.0, 0.0)
            pairs = zip(sums, shallow.moment_terms(xs, ds), strict=True)
            return [total + gates * tile.spread_rows(term) for total, term in pairs]

        def add_several(group: Any, sums: list[Array]) -> list[Array]:
            return lax.fori_loop(
                0, unroll, lambda i, s: add_samples(group * unroll + i, s), sums, unroll=True
            )

        groups = live_ref[block] * (_BLOCK_SAMPLES // (rows * unroll))
        sums = lax.fori_loop(0, groups, add_several, [tile.zeros()] * (outputs * inputs))
        for number, total in enumerate(sums):
            result_ref[block, number, mine] = total.sum(0)

    def columns(array: Array) -> list[Array]:
        return [padded(array[:, i], _BLOCK_SAMPLES) for i in range(array.shape[1])]

    live = padded(inside, _BLOCK_SAMPLES).reshape(-1, _BLOCK_SAMPLES).max(1).astype(jnp.int32)
    inner = padded(inner, chunk)
    result = jax.ShapeDtypeStruct((len(live), outputs * inputs, inner.shape[1]), inner.dtype)
    grid = {"chunk": inner.shape[1] // chunk, "block": len(live)}
    operands = live, inner, columns(features), columns(cotangents)
    (partial_sums,) = launch(gradient_kernel, operands, [result], grid)
    return partial_sums.sum(0).reshape(outputs, inputs, -1)[..., :hidden]


def _gated_moments(mask: Mask, inner: Array, features: Array, cotangents: Array) -> Moments:
    """`shallow.gated_moments` of (time, env, ...) arrays, whose padding a rollout has zeroed."""
    moments = differentiable_as(lambda *xs: shallow.gated_moments(ACCELERATOR, *xs[:3]), _moments)
    features, cotangents = (x.reshape(mask.size, -1) for x in (features, cotangents))
    return moments(inner, features, cotangents, mask.ravel())


def summed_gradient(
    fallback: Backend, objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    if mask is None or not has_closed_form(objective, params):
        return fallback.summed_gradient(objective, params, samples, mask)
    network, unpack = jax.vjp(partial(Shallow.pack, objective.model), params)
    moments, batch = partial(_gated_moments, mask), (samples, objective.played)
    packed, extras = closed_form(ACCELERATOR, objective, network, moments, batch, mask)
    return *unpack(packed), extras
