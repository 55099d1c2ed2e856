"""A gymnax environment and its parameters, behind the `Environment` protocol."""

from dataclasses import dataclass
from typing import Any

from gymnax.environments import environment as base
from gymnax.environments import spaces as theirs
from jaxtyping import Array, PyTree

from jaxpg.envs.protocol import TimeStep
from jaxpg.envs.spaces import Box, Discrete


def converted_space(space: Any) -> Any:
    """gymnax's spaces as jaxpg's. Any other is left as it is."""
    if isinstance(space, theirs.Discrete):
        return Discrete(space.n, space.dtype)
    if isinstance(space, theirs.Box):
        return Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, theirs.Dict):
        return {name: converted_space(part) for name, part in space.spaces.items()}
    if isinstance(space, theirs.Tuple):
        return tuple(map(converted_space, space.spaces))
    return space


@dataclass(frozen=True, eq=False)
class Gymnax:
    """Steps by `step_env`, which unlike `step` computes no reset."""

    env: Any
    params: Any

    @property
    def action_space(self) -> Any:
        return converted_space(self.env.action_space(self.params))

    @property
    def observation_space(self) -> Any:
        return converted_space(self.env.observation_space(self.params))

    @property
    def max_steps(self) -> Any:
        return self.params.max_steps_in_episode

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self.env.reset_env(key, self.params)

    def step(self, key: Array, state: PyTree, action: Array) -> TimeStep:
        observation, state, reward, ended, _ = self.env.step_env(key, state, action, self.params)
        truncated = self.env.is_truncated(state, self.params)
        return TimeStep(observation, state, reward, ended, truncated)


class WrappedGymnax(Gymnax):
    """Wrappers forward `step_env` to what they wrap, so calling it would skip them."""

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, self.params)

    def step(self, key: Array, state: PyTree, action: Array) -> TimeStep:
        return self.step_and_restart(key, state, action)[0]

    def step_and_restart(self, key: Array, state: PyTree, action: Array) -> tuple[TimeStep, PyTree]:
        observation, state, reward, *flags, info = self.env.step(key, state, action, self.params)
        if len(flags) == 1:  # gymnax's legacy wrapper merges the two, and keeps them in `info`
            flags = [info.get("terminated", flags[0]), info.get("truncated", False)]
        return TimeStep(observation, state, reward, *flags), info.get("final_observation")


def adapted(env: Any, params: Any) -> Gymnax:
    is_plain = (
        isinstance(env, base.Environment)
        and type(env).step is base.Environment.step
        and type(env).reset is base.Environment.reset
        and not {"step", "reset"} & vars(env).keys()
    )
    return Gymnax(env, params) if is_plain else WrappedGymnax(env, params)
