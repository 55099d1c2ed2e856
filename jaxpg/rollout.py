"""Stage one: a policy plays a batch of environments.

`Player` is the whole of the logic, for one environment. A back end repeats it over time and over
the batch. Each environment's randomness comes from its own index in the whole batch, so results
do not depend on the back end, or on how the batch is split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxpg import backends, checks, streams
from jaxpg.backends import Backend
from jaxpg.distributions import Distribution
from jaxpg.distributions.noise import draw_noise, sample_from_noise
from jaxpg.envs.resolve import as_task
from jaxpg.envs.task import Task, if_ended, restart
from jaxpg.models import Model, Prediction
from jaxpg.models.policy import as_policy
from jaxpg.sizes import even_split
from jaxpg.streams import Seed, Seeds

__all__ = ["Position", "Trajectory", "episode_returns", "episodes", "segment", "start"]

# Whole episodes draw their randomness about this many steps at a time.
_BLOCK_STEPS = 20


class Trajectory(struct.PyTreeNode):
    """A batch of play, time first and environment second. Rollouts fill padding with zeros.

    Args:
        observation: What the policy saw.
        action: What it drew, before any clipping.
        reward: What that earned.
        mask: The steps inside episodes.
        distribution: What each action was drawn from.
        terminated: Where an episode ended. Only `segment` gives this and the next two.
        truncated: Where one was cut short.
        next_observation: What each step led to, before any restart.
        value: The policy's own estimates, if it has a value head.
    """

    observation: PyTree
    action: Array
    reward: Float[Array, "time env"]
    mask: Bool[Array, "time env"]
    distribution: Distribution | None = None
    terminated: Bool[Array, "time env"] | None = None
    truncated: Bool[Array, "time env"] | None = None
    next_observation: PyTree = None
    value: Float[Array, "time env"] | None = None

    @property
    def ended(self) -> Bool[Array, "time env"]:
        """In a segment, the steps after which the environment was restarted."""
        return self.terminated | self.truncated  # type: ignore[operator]


class Position(NamedTuple):
    """Where environments stand between two steps.

    Args:
        observation: What the policy is about to see.
        state: The environment's.
        alive: Whether the episode goes on.
        memory: The policy's, if it has any.
    """

    observation: PyTree
    state: PyTree
    alive: Array
    memory: PyTree = None


@dataclass(frozen=True, eq=False)
class Player:
    """A policy in one environment."""

    task: Task
    model: Model
    params: PyTree
    block_steps: int = _BLOCK_STEPS
    restarts: bool = False  # after an episode's end; otherwise what follows is padding
    greedy: bool = False

    def start(self, seed: Seed) -> Position:
        return _first_position(self.task, self.model.initial_memory(), seed)

    def draws(self, seed: Seed, block: Any) -> tuple[Array, Array]:
        """For each step of a block: the noise behind its action, and the environment's key."""
        # The actions' streams count down from -1. The reset's is 0, and the steps' count up.
        steps, noise_key = self.block_steps, streams.key(seed, -1 - block)
        noise = draw_noise(self._distribution_shape, noise_key, steps)
        keys = jax.vmap(lambda step: streams.key(seed, 1 + block * steps + step))(jnp.arange(steps))
        return noise, keys

    def advance(
        self,
        draw: tuple[Array, Array],
        position: Position,
        prediction: Prediction,
        restart: Callable[..., PyTree] = restart,
    ) -> tuple[Position, Trajectory]:
        """Act on the policy's prediction, and step the environment."""
        (noise, key), (memory, choices, value) = draw, prediction
        assert choices is not None
        action = choices.mode() if self.greedy else sample_from_noise(choices, noise)
        action = action.astype(self.task.action_shape.dtype)
        if self.restarts:
            step, final = self.task.step_and_restart(key, position.state, action, restart)
        else:
            step = self.task.step(key, position.state, action)
        reward, terminated, truncated = map(jnp.asarray, step[2:])

        alive = position.alive
        record = Trajectory(position.observation, action, reward, alive, choices, value=value)
        if self.restarts:
            record = record.replace(
                terminated=terminated, truncated=truncated, next_observation=final
            )
            memory = if_ended(step, self.model.initial_memory(), memory)
        else:
            record = jax.tree.map(lambda x: jnp.where(alive, x, jnp.zeros_like(x)), record)
            alive &= ~(terminated | truncated)  # the flags may fall back to false after the end
        return Position(step.observation, step.state, alive, memory), record

    @cached_property
    def _distribution_shape(self) -> Distribution:
        inputs = self.params, self.model.initial_memory(), self.task.observation_shape
        return jax.eval_shape(self.model.predict, *inputs).distribution


def blocks_of(horizon: int) -> tuple[int, int]:
    """How many blocks of randomness whole episodes draw, and the steps in each."""
    return even_split(horizon, _BLOCK_STEPS)


def _first_position(task: Task, memory: PyTree, seed: Seed) -> Position:
    return Position(*task.reset(streams.key(seed, 0)), jnp.array(True), memory)


def _player(task: Task, policy: Any, params: PyTree, **settings: Any) -> Player:
    model = as_policy(policy, task.observation_shape, task.parts, masks=task.discrete)
    return Player(task, model, lax.stop_gradient(params), **settings)


def _seeds(key: Array, first_env: Any, num_envs: int) -> Seeds:
    return streams.seeds(streams.root(key), first_env, num_envs)


def episodes(
    env: Any,
    policy: Any,
    params: PyTree,
    key: Array,
    num_envs: int,
    *,
    horizon: int | None = None,
    greedy: bool = False,
    env_params: Any = None,
    randomize: Any = None,
    first_env: Any = 0,
    backend: str | Backend = "auto",
) -> Trajectory:
    """One whole episode in each environment. No derivative flows through the result.

    Args:
        env: An id or an environment, as for the algorithms.
        policy: A Flax module from one observation to logits or a distribution, or a `Model`.
        params: The policy's.
        key: A random key.
        num_envs: How many episodes to play.
        horizon: The step at which they are cut. Default: the environment's limit.
        greedy: Take each distribution's mode, and not a sample.
        env_params: The environment's parameters, or a dict of the fields to change.
        randomize: How they are drawn for each episode, as for the algorithms.
        first_env: Where this part starts, in a batch that is split over devices.
        backend: What computes it, as for the algorithms.

    Returns:
        Arrays of shape (horizon, num_envs, ...), with zeros after each episode's end.

    Example:
        >>> key, policy = jax.random.key(0), jaxpg.MLP(outputs=2)
        >>> params = policy.init(key, jnp.zeros(4))
        >>> played = jaxpg.rollout.episodes("CartPole-v1", policy, params, key, 8, horizon=40)
        >>> played.observation.shape
        (40, 8, 4)
    """
    task = as_task(env, env_params, randomize)
    horizon = task.horizon(horizon)
    _, block_steps = blocks_of(horizon)
    player = _player(task, policy, params, block_steps=block_steps, greedy=greedy)
    seeds = _seeds(key, first_env, checks.count("num_envs", num_envs))
    return backends.resolve(backend).episodes(player, seeds, horizon)


def episode_returns(
    env: Any,
    policy: Any,
    params: PyTree,
    key: Array,
    num_episodes: int,
    *,
    greedy: bool = False,
    env_params: Any = None,
    randomize: Any = None,
    first_env: Any = 0,
    backend: str | Backend = "auto",
) -> Float[Array, " episode"]:
    """The undiscounted returns of fresh episodes, each played to the environment's own limit.

    No trajectory is kept, so memory does not grow with that limit.

    Args:
        env, policy, params, key, greedy, env_params, randomize: As for `episodes`.
        first_env, backend: Likewise.
        num_episodes: How many to play.
    """
    task = as_task(env, env_params, randomize)
    player = _player(task, policy, params, greedy=greedy)
    seeds = _seeds(key, first_env, checks.count("num_episodes", num_episodes))
    return backends.resolve(backend).episode_sums(player, seeds, task.max_steps, lambda x: x.reward)


def start(
    env: Any,
    key: Array,
    num_envs: int,
    *,
    env_params: Any = None,
    randomize: Any = None,
    first_env: Any = 0,
    memory: PyTree = None,
) -> Position:
    """Fresh episodes, for `segment` to play on from.

    Args:
        env, key, num_envs, env_params, randomize, first_env: As for `episodes`.
        memory: One environment's first memory, for a policy that has one.
    """
    task, seeds = (
        as_task(env, env_params, randomize),
        _seeds(key, first_env, checks.count("num_envs", num_envs)),
    )
    return jax.vmap(lambda seed: _first_position(task, memory, seed))(seeds)


def segment(
    env: Any,
    policy: Any,
    params: PyTree,
    key: Array,
    positions: Position,
    steps: int,
    *,
    env_params: Any = None,
    randomize: Any = None,
    first_env: Any = 0,
    backend: str | Backend = "auto",
) -> tuple[Position, Trajectory]:
    """A fixed number of steps in each environment. An episode that ends is restarted.

    Args:
        env, policy, params, key, env_params, randomize, first_env, backend: As for `episodes`.
        positions: From `start`, or from the previous segment.
        steps: How many to play.

    Returns:
        The new positions, and arrays of shape (steps, num_envs, ...) with no padding. No
        derivative flows through either.

    Example:
        >>> key, policy = jax.random.key(0), jaxpg.MLP(outputs=2)
        >>> params = policy.init(key, jnp.zeros(4))
        >>> where = jaxpg.rollout.start("CartPole-v1", jax.random.key(1), num_envs=8)
        >>> where, played = jaxpg.rollout.segment("CartPole-v1", policy, params, key, where, 50)
        >>> print(played.mask.all(), played.terminated.any())
        True True
    """
    task, steps = as_task(env, env_params, randomize), checks.count("rollout_steps", steps)
    task.check_restarts()
    player = _player(task, policy, params, block_steps=steps, restarts=True)
    if positions.memory is None and player.model.initial_memory() is not None:
        raise ValueError("the policy has memory: give start its first one, as memory=")
    seeds = _seeds(key, first_env, len(positions.alive))
    return backends.resolve(backend).segment(player, positions, seeds)
