"""The closed-form gradient's one heavy sum, in one launch.

Each thread keeps a few hidden units' weights and running sums in registers, while samples
stream past. Gates are recomputed there, so no activation ever reaches memory.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, PyTree

from jaxpg.backends.gpu import tiles
from jaxpg.backends.gpu.launch import Kernel
from jaxpg.backends.gpu.tiles import THREADS, Tile, padded
from jaxpg.backends.interface import Backend, Mask, ModelObjective, Objective
from jaxpg.backends.lanes import lanewise, program
from jaxpg.backends.lanes.lanewise import Lanewise
from jaxpg.backends.lanes.program import Slot
from jaxpg.backends.xla import rewritings, shallow, small_arrays
from jaxpg.backends.xla.gradient import has_closed_form, slopes_at
from jaxpg.backends.xla.shallow import Moments, Shallow
from jaxpg.backends.xla.tuning import ACCELERATOR
from jaxpg.distributions import Gaussian
from jaxpg.models import Model

_SAMPLES = 256  # that a block takes in one turn
_MOST_BLOCKS = 2048  # enough to fill any card several times. Each writes its own sums
_REGISTERS = 80  # for a thread's weights and sums
_UNROLL = 4


def _sums(inner: Array, features: Array, slopes: Array) -> tuple[Moments, Float[Array, " output"]]:
    """`shallow.gated_moments`, and the sum of the slopes. Features must be finite everywhere."""
    (inputs, hidden), outputs = inner.shape, slopes.shape[-1]
    units = max(1, 2 ** (_REGISTERS // (inputs * (outputs + 1))).bit_length() // 2)
    split = min(16, pl.next_power_of_2(pl.cdiv(hidden, units)))
    tile, wide = Tile(THREADS // split, split * units, split), Tile.of_rows(_SAMPLES)
    (rows, chunk), moments = tile.shape, inputs * outputs
    chunks, all_turns = pl.cdiv(hidden, chunk), pl.cdiv(slopes[..., 0].size, _SAMPLES)
    blocks, unroll = min(all_turns, _MOST_BLOCKS), min(_UNROLL, _SAMPLES // rows)

    def body(number: Array, operands: Any, results: Any) -> None:
        matrix_ref, bias_ref, *column_refs = operands
        block, part = (divide(number, jnp.int32(chunks)) for divide in (lax.div, lax.rem))
        mine = pl.ds(part * chunk, chunk)
        refs = [*(matrix_ref.at[i, mine] for i in range(inputs - 1)), bias_ref.at[mine]]
        weights = list(map(tile.load_units, refs))

        def add_rows(first: Array, sums: list[Array]) -> list[Array]:
            columns = [tile.load_rows(ref.at[pl.ds(first, rows)]) for ref in column_refs]
            xs, ds = columns[:-outputs], columns[-outputs:]
            gates = jnp.where(tile.layer(weights, xs) > 0, 1.0, 0.0)
            pairs = zip(sums, shallow.moment_terms(xs, ds), strict=True)
            return [total + gates * tile.spread_rows(term) for total, term in pairs]

        def take_turn(turn: Array, sums: list[Array]) -> list[Array]:
            first = (turn * blocks + block) * _SAMPLES
            ds = [wide.load_rows(ref.at[pl.ds(first, _SAMPLES)]) for ref in column_refs[-outputs:]]

            def add_several(group: Array, sums: list[Array]) -> list[Array]:
                start = first + group * (unroll * rows)
                return lax.fori_loop(
                    0, unroll, lambda i, xs: add_rows(start + i * rows, xs), sums, unroll=True
                )

            # Padding has no slope, so a stretch of it is skipped.
            is_live = wide.any(reduce(jnp.logical_or, [d != 0 for d in ds]))
            groups = is_live * (_SAMPLES // (unroll * rows))
            gated = lax.fori_loop(0, groups, add_several, sums[:moments])
            return gated + list(map(jnp.add, sums[moments:], ds))

        zeros = [tile.zeros()] * moments + [wide.as_rows(jnp.float32(0))] * outputs
        turns = lax.div(all_turns - 1 - block, jnp.int32(blocks)) + 1
        for row, total in enumerate(lax.fori_loop(0, turns, take_turn, zeros)):
            tile.store_units(results[0].at[block, row, mine], total.sum(0))

    columns = [x.ravel() for array in (features, slopes) for x in jnp.unstack(array, axis=-1)]
    result = jax.ShapeDtypeStruct((blocks, moments + outputs, chunks * chunk), jnp.float32)
    (of_blocks,) = Kernel("gradient", body, blocks * chunks, [result])(
        *(padded(x, chunk) for x in (inner[:-1], inner[-1])),
        *(padded(column, _SAMPLES) for column in columns),
    )
    sums = of_blocks.sum(0)
    return sums[:moments, :hidden].reshape(outputs, inputs, hidden), sums[moments:, 0]


def _slopes_over_outputs(
    each: Lanewise, given: dict[Slot, Array], extras: PyTree
) -> tuple[Array, PyTree]:
    """XLA writes over a kernel's result only part by part, so these come a quarter at a time."""
    slots = each.arguments[0]
    # The extras need the outputs too, so they must come first.
    written, extras = lax.optimization_barrier(([given[slot] for slot in slots], extras))
    size = pl.cdiv(len(written[0]), 4)
    for part in (slice(start, start + size) for start in range(0, len(written[0]), size)):
        now = given | dict(zip(slots, written, strict=True))
        slopes, _ = each.on_arrays(0, {slot: x[part] for slot, x in now.items()})
        slopes = lax.optimization_barrier(slopes)  # or XLA would store larger intermediates
        written = [
            lax.dynamic_update_slice_in_dim(x, slopes[..., i], part.start, 0)
            for i, x in enumerate(written)
        ]
    return jnp.stack(written, -1), extras


def unsupported_reason(model: Model, params: PyTree) -> str | None:
    if reason := shallow.unsupported_reason(model, params):
        return reason
    is_narrow = params["params"]["Dense_1"]["bias"].size <= small_arrays.MOST_CELLS
    return None if is_narrow else f"the policy has more than {small_arrays.MOST_CELLS} outputs"


def _in_closed_form(
    objective: ModelObjective, params: PyTree, samples: PyTree, mask: Mask
) -> tuple[PyTree, PyTree]:
    network, unpack = jax.vjp(partial(Shallow.pack, objective.model), lax.stop_gradient(params))
    seen, *others = samples
    allowed = jax.vmap(jax.vmap(partial(shallow.mask_in, objective.model)))(seen)
    if isinstance(played := objective.played, Gaussian):
        outputs = played.mean
    else:
        logits = shallow.flat_logits(played, allowed)
        outputs = logits[..., 1:] - logits[..., :1]
    batch = lax.stop_gradient((outputs, allowed, others, mask))
    features = jax.vmap(jax.vmap(partial(shallow.features, objective.model)))(seen)

    # Unrolled, all is elementwise on arrays of one shape, which XLA fuses into a single pass.
    example = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0, 0], batch))
    of_sample = partial(slopes_at, partial(rewritings.faster, ACCELERATOR), objective, network)
    each = lanewise.unrolled(of_sample, *example)
    given = dict(zip(each.program.inputs, lanewise.scalars(batch, example), strict=True))
    slopes, log_std = each.on_arrays(0, given)
    extras = jax.tree.map(jnp.sum, each.on_arrays(1, given))
    if mask.size >= tiles.LARGE_TRAJECTORY:
        slopes, extras = _slopes_over_outputs(each, given, extras)
    moments, bias = _sums(network.inner, lax.stop_gradient(features), slopes)
    log_std = None if log_std is None else log_std.sum((0, 1))
    return *unpack(network.gradient(moments, bias, log_std)), extras


def summed_gradient(
    fallback: Backend, objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    plain = partial(fallback.summed_gradient, objective, params, samples, mask)
    if not has_closed_form(objective, params):
        return plain()
    if mask is None:
        mask = jnp.ones(jax.tree.leaves(samples)[0].shape[:2], bool)
    return program.with_derivatives_of(plain, _in_closed_form(objective, params, samples, mask))
