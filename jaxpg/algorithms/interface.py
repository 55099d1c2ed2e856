"""What every algorithm carries, reports and offers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxpg.distributions import Distribution
from jaxpg.kernels.backend import Backend
from jaxpg.normalization import RunningMoments
from jaxpg.options import Options
from jaxpg.rollout import Position


class Counter(struct.PyTreeNode):
    """An exact 64-bit total in two words, since JAX's integers have 32 bits by default."""

    high: Array
    low: Array

    def __add__(self, amount: Array) -> "Counter":
        low = self.low + jnp.asarray(amount).astype(jnp.uint32)
        return Counter(self.high + (low < self.low), low)

    def total(self) -> np.ndarray:
        """The total on the host, with one entry per member of a population."""
        return (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)

    def __int__(self) -> int:
        return int(self.total())


class Actors(struct.PyTreeNode):
    """The episodes in progress, for algorithms whose rollouts run on across updates."""

    positions: Position
    episode_return: Float[Array, " env"]
    episode_length: Float[Array, " env"]
    discounted_return: Float[Array, " env"]


class State(struct.PyTreeNode):
    """Everything that training carries. Parts that an algorithm does not use are None."""

    params: PyTree  # the variables of `algo.policy`
    opt_state: PyTree
    key: Array
    updates: Array
    env_steps: Counter
    critic_params: PyTree = None
    critic_opt_state: PyTree = None
    observation_stats: list[RunningMoments | None] | None = None
    reward_stats: RunningMoments | None = None
    actors: Actors | None = None
    # The options on which the meaning of the weights depends, as (name, value) pairs.
    made_with: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())

    def check_made_with(self, settings: tuple[tuple[str, Any], ...]) -> None:
        """Raise if the weights would mean something else under these settings."""
        for name, value in self.made_with:
            if dict(settings).get(name, value) != value:
                raise ValueError(
                    f"this state was trained with {name}={value!r}, on which the meaning of its "
                    "weights depends: build the algorithm with that too"
                )


class Metrics(NamedTuple):
    """What one update reports."""

    episode_return: Array  # the mean over the episodes that ended, in raw rewards; NaN if none did
    episode_length: Array
    episodes: Array
    env_steps: Array  # steps inside episodes; padding never counts
    entropy: Array  # the mean per step
    grad_norm: Array  # of the policy's gradient, before clipping
    skipped: Array  # a gradient was not finite, so nothing was learned


class Init(Protocol):
    def __call__(
        self, key: Array, params: PyTree = None, *, start_from: State | None = None
    ) -> State: ...


class Train(Protocol):
    def __call__(self, state: State, num_updates: int) -> tuple[State, Metrics]: ...


class Evaluate(Protocol):
    def __call__(
        self, state: State, key: Array, num_episodes: int = 100, greedy: bool = False
    ) -> Float[Array, " episode"]: ...


class Act(Protocol):
    def __call__(
        self, state: State, key: Array, observation: PyTree, greedy: bool = False
    ) -> Array: ...


@dataclass(frozen=True, eq=False)
class Algorithm:
    """Pure, compiled functions, and the objects that they close over."""

    name: str
    options: Options
    backend: Backend  # which one was taken, and why
    init: Init = field(repr=False)
    step: Callable[[State], tuple[State, Metrics]] = field(repr=False)
    train: Train = field(repr=False)
    evaluate: Evaluate = field(repr=False)
    act: Act = field(repr=False)
    distribution: Callable[[State, PyTree], Distribution] = field(repr=False)
    env: Any = field(repr=False)
    env_params: Any = field(repr=False)
    policy: Any = field(repr=False)
    critic: Any = field(repr=False)
    batch_bytes: int = field(repr=False)  # about the memory that one update needs
    unused_options: frozenset[str] = field(repr=False)  # whose values make no difference here
