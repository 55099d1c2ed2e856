"""A whole batch of episodes in one launch. Each environment stays in registers throughout."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.gpu import elementwise, requirements
from jaxpg.backends.gpu.launch import THREADS, Tile, launch, padded
from jaxpg.backends.interface import Playable
from jaxpg.backends.lanes import lanewise
from jaxpg.backends.lanes.lanewise import Lanewise
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.xla import shallow
from jaxpg.backends.xla.rollout import BlockPlayer
from jaxpg.backends.xla.shallow import Shallow
from jaxpg.backends.xla.tuning import ACCELERATOR
from jaxpg.streams import Seeds

_MOST_UNITS = 1024  # their weights must fit in shared memory
_FEATURES, _POSITION, _RECORD = range(3)


class ThreadLayout(NamedTuple):
    split: int  # threads that share one environment's hidden units
    envs: int  # environments per thread
    units: int  # hidden units that a thread handles at a time
    unroll: int


def _thread_layout(num_envs: int) -> ThreadLayout:
    """A small batch leaves most of the GPU idle, so several threads share each environment.

    A large one is bound by instruction count, so each weight that is read serves several.
    """
    if num_envs <= 4096:
        return ThreadLayout(8, 1, 16, 1)
    return ThreadLayout(1, 2, 4, 8)


def _lanewise_step(player: Playable, blocks: BlockPlayer, network: Shallow) -> Lanewise:
    """All of one step but the hidden layer, whose `outputs` it is given."""

    def step(position: Any, outputs: Array, draw: PyTree) -> tuple[PyTree, ...]:
        after, record = blocks.advance(draw, position, network.prediction(outputs))
        # These two follow from the episode's length and the outputs, which are smaller.
        kept = record.replace(mask=None, distribution=None), jnp.where(record.mask, outputs, 0)
        return shallow.features(player.model, position.observation), after, kept

    def first_draw() -> PyTree:
        return jax.tree.map(lambda x: x[0], blocks.draws(jnp.zeros(2, jnp.uint32), 0))

    example = blocks.position, *jax.eval_shape(lambda: (network.bias, first_draw()))
    return Lanewise(elementwise.apply, step, *example)


def _prepare(player: Playable) -> tuple[Shallow, BlockPlayer, Lanewise]:
    """What the kernel is made of. Raises `UnsupportedError` with the reason if it cannot be."""
    if reason := shallow.unsupported_reason(player.model, player.params):
        raise UnsupportedError(reason)
    network, blocks = Shallow.pack(player.model, player.params), BlockPlayer(ACCELERATOR, player)
    if network.inner.shape[1] > _MOST_UNITS:
        raise UnsupportedError(f"the policy has more than {_MOST_UNITS} hidden units")
    if blocks.has_effects:
        raise UnsupportedError(
            "the environment has side effects, such as a callback or a write to a ref"
        )
    try:
        step = _lanewise_step(player, blocks, network)
        step.check()
    except UnsupportedError as error:
        raise UnsupportedError(f"the environment uses {error}") from error
    return network, blocks, step


def unsupported_reason(player: Playable) -> str | None:
    try:
        _prepare(player)
    except UnsupportedError as error:
        return str(error)
    return None


def _play(
    step: Lanewise,
    network: Shallow,
    start: list[Array],
    draws: list[Array],
    block_steps: int,
    layout: ThreadLayout,
) -> tuple[Array, list[Array]]:
    """The episodes' lengths, and the scalars of their records as (time, env) arrays."""
    (steps, num_envs), inputs = draws[0].shape, len(network.inner)
    chunk = layout.split * layout.units
    tile = Tile(THREADS // layout.split * layout.envs, chunk, layout.split)
    weights = padded(jnp.concatenate([network.inner, network.outer.T]), chunk)
    chunks, outputs = weights.shape[1] // chunk, len(network.bias)

    def rollout_kernel(*refs: Any) -> None:
        weights_ref, bias_ref, shared_refs, start_refs, draw_refs, result_refs, on_chip = refs
        length_ref, *record_refs = result_refs
        mine = pl.ds(lax.axis_index("block") * tile.shape[0], tile.shape[0])
        shared = [ref[0] for ref in shared_refs]
        on_chip[...] = weights_ref[...]
        plgpu.commit_smem()

        def load_chunk(number: Any) -> list[Array]:
            first = [row * chunks * chunk + number * chunk for row in range(len(weights))]
            return [tile.load_units(on_chip.at[pl.ds(index, chunk)]) for index in first]

        resident = load_chunk(0) if chunks == 1 else None
        bias = [bias_ref[i] for i in range(outputs)]

        def hidden_layer(features: list[Array]) -> list[Array]:
            def add_chunk(number: Any, totals: list[Array]) -> list[Array]:
                some = resident or load_chunk(number)
                hidden = jnp.maximum(tile.before_relu(some[:inputs], features), 0)
                return [t + hidden * w for t, w in zip(totals, some[inputs:], strict=True)]

            unroll = math.gcd(chunks, layout.unroll)
            totals = lax.fori_loop(0, chunks, add_chunk, [tile.zeros()] * outputs, unroll=unroll)
            return [total.sum(1) + offset for total, offset in zip(totals, bias, strict=True)]

        def load_draws(time: Any) -> list[Array]:
            return [tile.load_rows(ref.at[jnp.minimum(time, steps - 1), mine]) for ref in draw_refs]

        def store(time: Any, record: list[Any]) -> None:
            for ref, value in zip(record_refs, record, strict=True):
                ref[time, mine] = tile.as_rows(value)

        def play_step(time: Any, carry: Any) -> Any:
            position, drawn, length = carry
            drawn_next = load_draws(time + 1)  # early, so that the wait for memory is hidden
            (features,) = step([_FEATURES], shared, position)
            outputs = hidden_layer([tile.as_rows(feature) for feature in features])
            after, record = step([_POSITION, _RECORD], shared, position, outputs, drawn)
            store(time, record)
            return [tile.as_rows(value) for value in after], drawn_next, length + position[-1]

        def unfinished(state: Any) -> Array:
            time, ((*_, alive), _, _) = state
            return (time < steps) & (alive.max() > 0)

        def play_block(state: Any) -> Any:
            time, carry = state
            carry = lax.fori_loop(0, block_steps, lambda i, c: play_step(time + i, c), carry)
            return time + block_steps, carry

        position = [tile.load_rows(ref.at[mine]) for ref in start_refs]
        first = position, load_draws(0), tile.as_rows(jnp.int32(0))
        end, (_, _, length) = lax.while_loop(unfinished, play_block, (0, first))
        length_ref[mine] = length
        zeros = [jnp.zeros((), ref.dtype) for ref in record_refs]
        lax.fori_loop(end, steps, lambda time, _: store(time, zeros), None)

    record = jax.eval_shape(lambda x: lanewise.scalars(x, x), step.results[_RECORD])
    results = [jax.ShapeDtypeStruct((num_envs,), jnp.int32)]
    results += [jax.ShapeDtypeStruct((steps, num_envs), x.dtype) for x in record]
    flat = padded(weights.ravel(), THREADS)
    operands = flat, network.bias, [x[None] for x in step.shared], start, draws
    grid, scratch = {"block": num_envs // tile.shape[0]}, [plgpu.SMEM(flat.shape, flat.dtype)]
    length, *record = launch(rollout_kernel, lax.stop_gradient(operands), results, grid, scratch)
    return length, record


def episodes(player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    try:
        network, blocks, step = _prepare(player)
    except UnsupportedError as error:
        raise requirements.refusal(str(error)) from error
    num_envs = len(seeds)
    layout = _thread_layout(num_envs)

    seeds = padded(seeds.T, THREADS // layout.split * layout.envs).T
    start = jax.vmap(player.start)(seeds)._replace(alive=jnp.arange(len(seeds)) < num_envs)
    draws = reference.batch_draws(
        blocks.draws, seeds, jnp.arange(pl.cdiv(horizon, player.block_steps))
    )
    inputs = lanewise.scalars(start, step.example[0]), lanewise.scalars(draws, step.example[2])
    length, kept = _play(step, network, *inputs, player.block_steps, layout)

    records, outputs = lanewise.assembled(
        [x[:horizon, :num_envs] for x in kept], step.results[_RECORD]
    )
    mask = jnp.arange(horizon)[:, None] < length[:num_envs]

    def played(outputs: Array, inside: Array) -> Any:
        distribution = network.prediction(outputs).distribution
        return jax.tree.map(lambda x: jnp.where(inside, x, 0), distribution)

    return records.replace(mask=mask, distribution=jax.vmap(jax.vmap(played))(outputs, mask))
