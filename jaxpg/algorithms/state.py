"""What training carries from one update to the next."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxpg.normalization import RunningMoments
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
    critic_memory: PyTree = None  # the policy's is in the positions


class State(struct.PyTreeNode):
    """Everything that training carries. Parts that an algorithm does not use are None.

    Args:
        params: The variables of `algo.policy`.
        opt_state: Their optimiser's.
        key: The source of the next update's randomness.
        updates: How many have been made.
        env_steps: Their total of steps. `int` gives it exactly, also beyond 32 bits.
        critic_params, critic_opt_state: The same as the first two, for `algo.critic`.
        observation_stats, reward_stats: The running statistics that normalise them.
        actors: The episodes in progress, for A2C and PPO.
        made_with: The options on which the meaning of the weights depends, as (name, value) pairs.
    """

    params: PyTree
    opt_state: PyTree
    key: Array
    updates: Array
    env_steps: Counter
    critic_params: PyTree = None
    critic_opt_state: PyTree = None
    observation_stats: list[RunningMoments | None] | None = None
    reward_stats: RunningMoments | None = None
    actors: Actors | None = None
    made_with: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())


def check_made_with(state: State, settings: tuple[tuple[str, Any], ...]) -> None:
    """Raise if the state's weights would mean something else under these settings."""
    for name, value in state.made_with:
        if dict(settings).get(name, value) != value:
            raise ValueError(
                f"this state was trained with {name}={value!r}, on which the meaning of its "
                "weights depends: build the algorithm with that too"
            )
