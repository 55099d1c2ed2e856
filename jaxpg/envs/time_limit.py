"""Counts the steps of an environment that follows the protocol, and truncates its episodes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.envs import spaces
from jaxpg.envs.protocol import LONGEST, TimeStep


class TimedState(NamedTuple):
    state: PyTree
    time: Array


def countable(limit: Any) -> Any:
    return min(limit, LONGEST) if isinstance(limit, int | float) else limit


class TimeLimit:
    def __init__(self, env: Any) -> None:
        self._env, self.max_steps = env, env.max_steps
        self.action_space = spaces.converted(env.action_space)

    @property
    def observation_space(self) -> Any:
        return spaces.converted(self._env.observation_space)

    def reset(self, key: Array) -> tuple[PyTree, TimedState]:
        first = self._env.reset(key)
        if not (isinstance(first, tuple) and len(first) == 2):
            raise TypeError("the environment's reset must return the pair (observation, state)")
        return first[0], TimedState(first[1], jnp.int32(0))

    def step(self, key: Array, state: TimedState, action: Array) -> TimeStep:
        step, time = self._env.step(key, state.state, action), state.time + 1
        if not isinstance(step, TimeStep):
            raise TypeError(
                "the environment's step must return a jaxpg.envs.TimeStep, not a "
                f"{type(step).__name__}"
            )
        truncated = jnp.logical_or(step.truncated, time >= countable(self.max_steps))
        return step._replace(state=TimedState(step.state, time), truncated=truncated)
