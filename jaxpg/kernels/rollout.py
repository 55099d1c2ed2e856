"""A whole batch of episodes in one launch. Each environment stays in registers throughout."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from jaxpg import checks, rollout, shallow
from jaxpg.compute import hardware, streams
from jaxpg.envs import Task, as_task
from jaxpg.kernels import lanes
from jaxpg.kernels.elementwise import UnsupportedError
from jaxpg.kernels.launch import THREADS, Tile, launch, padded
from jaxpg.policies import Network
from jaxpg.rollout import Player, Position, Trajectory
from jaxpg.shallow import Shallow

_MOST_UNITS = 1024  # their weights must fit in shared memory
_FEATURES, _POSITION, _RECORD = range(3)


class Plan(NamedTuple):
    split: int  # threads that share one environment's hidden units
    envs: int  # environments per thread
    units: int  # hidden units that a thread handles at a time
    unroll: int


def _plan(num_envs: int, network: Shallow) -> Plan:
    """A small batch leaves most of the GPU idle, so several threads share each environment.

    A large one is bound by instruction count, so each weight that is read serves several.
    """
    if num_envs <= 4096:
        return Plan(8, 1, 16, 1)
    return Plan(1, 2, 4, 8)


def _lanewise_step(player: Player, policy: Network, network: Shallow) -> lanes.Lanewise:
    """All of one step but the hidden layer, whose `outputs` it is given."""

    def step(position: Position, outputs: Array, draws: PyTree) -> tuple[PyTree, ...]:
        after, played = player.advance(position, network.distribution(outputs), draws)
        outputs = jnp.where(played.mask, outputs, 0)
        record = played.observation, played.action, played.reward, outputs
        return shallow.features(policy)(position.observation), after, record

    def example(seed: Array) -> tuple[PyTree, ...]:
        first = rollout.start_seeded(player.task, seed[None]), player.draw(seed, 0, 1)
        position, draws = jax.tree.map(lambda x: x[0], first)
        return position, network.bias, draws

    return lanes.Lanewise(step, *jax.eval_shape(example, jnp.zeros(2, jnp.uint32)))


def obstacle(task: Task, policy: Network, params: PyTree) -> str | None:
    """Why the kernel cannot play this task with this policy, or None if it can."""
    if reason := shallow.obstacle(policy, params):
        return reason
    network = Shallow.pack(policy, params)
    if network.inner.shape[1] > _MOST_UNITS:
        return f"the policy has more than {_MOST_UNITS} hidden units"
    player = Player(task, policy, params)
    if player.has_effects:
        return "the environment has side effects, such as a callback or a write to a ref"
    try:
        _lanewise_step(player, policy, network).check()
    except UnsupportedError as error:
        return f"the environment uses {error}"
    return None


def _play(
    step: lanes.Lanewise,
    network: Shallow,
    start: list[Array],
    draws: list[Array],
    block_steps: int,
    plan: Plan,
) -> tuple[Array, list[Array]]:
    """The episodes' lengths, and the scalars of their records as (time, env) arrays."""
    (steps, num_envs), inputs = draws[0].shape, len(network.inner)
    chunk = plan.split * plan.units
    tile = Tile(THREADS // plan.split * plan.envs, chunk, plan.split)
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

            unroll = math.gcd(chunks, plan.unroll)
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

    record = jax.eval_shape(lambda x: lanes.scalars(x, x), step.results[_RECORD])
    results = [jax.ShapeDtypeStruct((num_envs,), jnp.int32)]
    results += [jax.ShapeDtypeStruct((steps, num_envs), x.dtype) for x in record]
    flat = padded(weights.ravel(), THREADS)
    operands = flat, network.bias, [x[None] for x in step.shared], start, draws
    grid, scratch = {"block": num_envs // tile.shape[0]}, [plgpu.SMEM(flat.shape, flat.dtype)]
    length, *record = launch(rollout_kernel, lax.stop_gradient(operands), results, grid, scratch)
    return length, record


def episodes(
    env: Any,
    policy: Network,
    params: PyTree,
    key: Array,
    num_envs: int,
    *,
    horizon: int | None = None,
    env_params: Any = None,
    first_env: Any = 0,
) -> Trajectory:
    """`jaxpg.rollout.episodes`, with the same random numbers, where there is no `obstacle`."""
    task, params = as_task(env, env_params), lax.stop_gradient(params)
    horizon, num_envs = task.horizon(horizon), checks.count("num_envs", num_envs)
    player, network = Player(task, policy, params), Shallow.pack(policy, params)
    step, plan = _lanewise_step(player, policy, network), _plan(num_envs, network)
    blocks, block_steps = hardware.even_split(horizon, rollout.BLOCK_STEPS)

    per_block = THREADS // plan.split * plan.envs
    seeds = streams.seeds(streams.root(key), first_env, num_envs + -num_envs % per_block)
    start = rollout.start_seeded(task, seeds)._replace(alive=jnp.arange(len(seeds)) < num_envs)
    draws = jax.vmap(lambda block: player.draw_batch(seeds, block, block_steps))(jnp.arange(blocks))
    draws = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), draws)
    inputs = lanes.scalars(start, step.example[0]), lanes.scalars(draws, step.example[2])
    length, record = _play(step, network, *inputs, block_steps, plan)

    record = [x[:horizon, :num_envs] for x in record]
    observation, action, reward, outputs = lanes.assembled(record, step.results[_RECORD])
    mask = jnp.arange(horizon)[:, None] < length[:num_envs]

    def played(outputs: Array, inside: Array) -> Any:
        return jax.tree.map(lambda x: jnp.where(inside, x, 0), network.distribution(outputs))

    return Trajectory(observation, action, reward, mask, jax.vmap(jax.vmap(played))(outputs, mask))
