"""The closed-form gradient's one heavy sum, in one launch.

Each thread keeps a few hidden units' weights and running sums in registers, while samples
stream past. Gates are recomputed there, so no activation ever reaches memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from jaxpg import shallow
from jaxpg.kernels.launch import THREADS, Tile, differentiable_as, launch, padded
from jaxpg.shallow import Moments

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


def gated_moments(
    inner: Float[Array, "feature+1 hidden"],
    features: Float[Array, "time env feature"],
    cotangents: Float[Array, "time env output"],
    mask: Bool[Array, "time env"],
) -> Moments:
    """`jaxpg.shallow.gated_moments`, skipping blocks of padding. Padding must be finite."""
    moments = differentiable_as(lambda *args: shallow.gated_moments(*args[:3]), _moments)
    features, cotangents = (x.reshape(mask.size, -1) for x in (features, cotangents))
    return moments(inner, features, cotangents, mask.ravel())
