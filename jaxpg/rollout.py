"""Stage one: a policy plays a batch of environments.

Every environment's randomness comes from its own index in the whole batch, so results do not
depend on how the batch is split into blocks or across devices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxpg import checks, policies, shallow
from jaxpg.compute import batching, hardware, native, program, simd, streams
from jaxpg.distributions import Distribution, samples_from_noise
from jaxpg.envs import Task, as_task
from jaxpg.policies import Network

# Whole episodes draw their randomness, and look whether all have ended, once per block of steps.
BLOCK_STEPS = 20


class Trajectory(struct.PyTreeNode):
    """A batch of play, time first and environment second. Rollouts fill padding with zeros."""

    observation: PyTree
    action: Array  # as drawn, before any clipping
    reward: Float[Array, "time env"]
    mask: Bool[Array, "time env"]  # the steps inside episodes
    distribution: Distribution | None = None  # what each action was drawn from
    # Only rollouts that run on across episodes have these:
    terminated: Bool[Array, "time env"] | None = None
    truncated: Bool[Array, "time env"] | None = None
    next_observation: PyTree = None  # before any reset


class Position(NamedTuple):
    """Where environments stand between two steps."""

    observation: PyTree
    state: PyTree
    alive: Array


class Player:
    """How one environment is started and stepped. Every rollout, on any backend, is made of it."""

    def __init__(
        self,
        task: Task,
        policy: Network,
        params: PyTree,
        *,
        restart: bool = False,
        greedy: bool = False,
    ) -> None:
        self.task, self.restart, self.greedy = task, restart, greedy
        self.members_at_once = partial(members_at_once, policy, params)
        self.distribution: Callable[[PyTree], Distribution]
        if shallow.obstacle(policy, params):
            self.distribution = lambda seen: policies.distribution(policy, params, seen)
        else:
            network, features = shallow.Shallow.pack(policy, params), shallow.features(policy)
            self.distribution = lambda seen: network.distribution(network.outputs(features(seen)))
        observation, state = task.shapes
        self.distribution_shape = jax.eval_shape(self.distribution, observation)
        self._from_noise = samples_from_noise(self.distribution_shape)
        transition = partial(task.step, restart=restart)
        inputs = jax.eval_shape(jax.random.key, 0), state, task.action_shape
        self._draw, self._finish, self.has_effects = program.split_at_key(transition, *inputs)

    def draw(self, seed: Array, block: Any, steps: int) -> PyTree:
        """All the randomness of one block of steps, time first: the policy's and the physics'."""
        # The policy's streams count down from -1. The reset's is 0, and the steps' count up.
        if self._from_noise:
            noise_key = streams.key(seed, -1 - block, streams.UNROLLED)
            noise = self.distribution_shape.noise(noise_key, (steps,))
        else:
            noise = jax.random.split(streams.key(seed, -1 - block), steps)
        # Environments get JAX's own kind of key, which some of its samplers insist on.
        step_numbers = 1 + block * steps + jnp.arange(steps)
        return noise, jax.vmap(lambda n: self._draw(streams.key(seed, n)))(step_numbers)

    def draw_batch(self, seeds: Array, block: Any, steps: int) -> PyTree:
        return jax.vmap(lambda seed: self.draw(seed, block, steps), out_axes=1)(seeds)

    def advance(
        self, position: Position, distribution: Distribution, draws: PyTree
    ) -> tuple[Position, Trajectory]:
        noise, physics_draws = draws
        sample = distribution.from_noise if self._from_noise else distribution.sample
        action = distribution.mode() if self.greedy else sample(noise)
        action = action.astype(self.task.action_shape.dtype)
        outcome = self._finish(physics_draws, position.state, action)
        step = Trajectory(
            position.observation, action, outcome.reward, position.alive, distribution
        )
        if self.restart:
            return Position(outcome.observation, outcome.state, position.alive), step.replace(
                terminated=outcome.terminated,
                truncated=outcome.truncated,
                next_observation=outcome.final_observation,
            )
        # gymnax's flags can fall back to false after an episode's end, so ours latches.
        alive = position.alive & ~(outcome.terminated | outcome.truncated)
        step = jax.tree.map(lambda x: jnp.where(position.alive, x, jnp.zeros_like(x)), step)
        return Position(outcome.observation, outcome.state, alive), step

    def play(
        self, positions: Position, seeds: Array, block: Any, steps: int
    ) -> tuple[Position, Trajectory]:
        """One block of steps for a batch of environments."""

        def step(position: Position, draws: PyTree) -> tuple[Position, Trajectory]:
            distribution = self.distribution(position.observation)
            return simd.in_vector_form(self.advance, position, distribution, draws)

        def while_any_is_alive(positions: Position, draws: PyTree) -> tuple[Position, Trajectory]:
            padding = jax.tree.map(jnp.zeros_like, jax.eval_shape(step_all, positions, draws)[1])
            any_alive = batching.in_any_member(positions.alive.any())
            return lax.cond(any_alive, step_all, lambda *_: (positions, padding), positions, draws)

        step_all = jax.vmap(step)
        # Steps that only fill up the block are harmless, unless the environment has effects.
        body = while_any_is_alive if self.has_effects else step_all
        draws = native.in_one_call(lambda: self.draw_batch(seeds, block, steps))
        unroll = hardware.tuning().unroll
        return native.in_one_call(lambda: lax.scan(body, positions, draws, unroll=unroll))


def members_at_once(policy: Network, params: PyTree, num_envs: int) -> int:
    """How many members of a population, with `num_envs` each, are best run together."""
    # Alone, a shallow policy's steps are one native call, which beats sharing a dispatch.
    alone = hardware.on_cpu() and num_envs >= 8 and not shallow.obstacle(policy, params)
    return 1 if alone else hardware.tuning().lanes // num_envs


def start_seeded(task: Task, seeds: Array) -> Position:
    observation, state = jax.vmap(lambda seed: task.reset(streams.key(seed, 0)))(seeds)
    return Position(observation, state, jnp.ones(len(seeds), bool))


def start(
    env: Any, key: Array, num_envs: int, *, env_params: Any = None, first_env: Any = 0
) -> Position:
    """Fresh episodes, for `segment` to play on from."""
    seeds = streams.seeds(streams.root(key), first_env, checks.count("num_envs", num_envs))
    return start_seeded(as_task(env, env_params), seeds)


def _write(buffer: Array, block: Array, *corner: Any) -> Array:
    corner = tuple(jnp.asarray(i, jnp.int32) for i in (*corner, *[0] * (buffer.ndim - len(corner))))
    return lax.dynamic_update_slice(buffer, block, corner, allow_negative_indices=False)


def _fold_episodes(
    player: Player,
    key: Array,
    envs: tuple[Any, int],
    limit: Any,
    block_steps: int,
    initial: Callable[[], Any],
    absorb: Callable[[Any, Trajectory, Array, Array], Any],
) -> Any:
    """Fold `absorb(total, block, first_step, first_env)` over the blocks of whole episodes."""
    first_env, num_envs = envs
    root = streams.root(key)
    lanes = num_envs if player.has_effects else hardware.tuning().lanes  # so that none is repeated
    groups, width = hardware.even_split(num_envs, lanes)

    def play_group(group: Any, total: Any) -> Any:
        # The last group may overlap the one before, and then repeats some episodes exactly.
        first = jnp.minimum(group * width, num_envs - width)
        seeds = streams.seeds(root, first_env + first, width)

        def unfinished(carry: tuple[Array, Position, Any]) -> Array:
            block, positions, _ = carry
            return batching.in_any_member(positions.alive.any() & (block * block_steps < limit))

        def play_block(carry: tuple[Array, Position, Any]) -> tuple[Array, Position, Any]:
            block, positions, total = carry
            positions, steps = player.play(positions, seeds, block, block_steps)
            return block + 1, positions, absorb(total, steps, block * block_steps, first)

        carry = jnp.int32(0), start_seeded(player.task, seeds), total
        return lax.while_loop(unfinished, play_block, carry)[2]

    def play_all() -> Any:
        return lax.fori_loop(0, groups, play_group, initial())

    return batching.in_groups(play_all, player.members_at_once(width), constant=True)


def episodes(
    env: Any,
    policy: Network,
    params: PyTree,
    key: Array,
    num_envs: int,
    *,
    horizon: int | None = None,
    greedy: bool = False,
    env_params: Any = None,
    first_env: Any = 0,
) -> Trajectory:
    """One whole episode in each of `num_envs` environments, cut at `horizon` steps.

    `first_env` is this part's offset when a batch is split across devices. The result is a
    constant: no derivative flows through it.
    """
    task = as_task(env, env_params)
    horizon, num_envs = task.horizon(horizon), checks.count("num_envs", num_envs)
    player = Player(task, policy, params, greedy=greedy)
    blocks, block_steps = hardware.even_split(horizon, BLOCK_STEPS)
    scalars = (jax.ShapeDtypeStruct((), jnp.result_type(kind)) for kind in (float, bool))
    shapes: Any = task.shapes[0], task.action_shape, *scalars, player.distribution_shape

    def empty() -> Trajectory:
        size = blocks * block_steps, num_envs
        return jax.tree.map(lambda x: jnp.zeros(size + x.shape, x.dtype), Trajectory(*shapes))

    def record(buffers: Trajectory, steps: Trajectory, time: Array, first: Array) -> Trajectory:
        return jax.tree.map(lambda buffer, x: _write(buffer, x, time, first), buffers, steps)

    envs = first_env, num_envs
    padded = _fold_episodes(player, key, envs, horizon, block_steps, empty, record)
    return jax.tree.map(lambda x: x[:horizon], padded)


def episode_returns(
    env: Any,
    policy: Network,
    params: PyTree,
    key: Array,
    num_episodes: int,
    *,
    greedy: bool = False,
    env_params: Any = None,
    first_env: Any = 0,
) -> Float[Array, " episode"]:
    """The undiscounted returns of fresh episodes, each played to the environment's own limit."""
    task = as_task(env, env_params)
    num_episodes = checks.count("num_episodes", num_episodes)

    def add(totals: Array, steps: Trajectory, time: Array, first: Array) -> Array:
        in_limit = (time + jnp.arange(BLOCK_STEPS) < task.limit)[:, None]
        earned = jnp.where(in_limit, steps.reward, 0).sum(0)
        before = jnp.where(time == 0, 0, lax.dynamic_slice_in_dim(totals, first, len(earned)))
        return _write(totals, before + earned, first)

    player, envs = Player(task, policy, params, greedy=greedy), (first_env, num_episodes)
    return _fold_episodes(
        player, key, envs, task.limit, BLOCK_STEPS, lambda: jnp.zeros(num_episodes), add
    )


def segment(
    env: Any,
    policy: Network,
    params: PyTree,
    key: Array,
    positions: Position,
    steps: int,
    *,
    env_params: Any = None,
    first_env: Any = 0,
) -> tuple[Position, Trajectory]:
    """`steps` more steps from `positions` (see `start`). An episode that ends is restarted."""
    task = as_task(env, env_params)
    task.check_final_observation()
    player = Player(task, policy, params, restart=True)
    num_envs, steps = len(positions.alive), checks.count("rollout_steps", steps)
    seeds = streams.seeds(streams.root(key), first_env, num_envs)

    def play() -> tuple[Position, Trajectory]:
        return player.play(positions, seeds, 0, steps)

    return batching.in_groups(play, player.members_at_once(num_envs), constant=True)
