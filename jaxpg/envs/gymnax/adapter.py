"""A gymnax environment and its parameters, behind the `Environment` protocol."""

from dataclasses import dataclass
from typing import Any

from gymnax.environments import environment as base
from jaxtyping import Array, PyTree

from jaxpg.envs import spaces
from jaxpg.envs.protocol import TimeStep


class NoFinalObservationError(Exception):
    """`step` gives five values, and nothing to tell its one flag apart."""


@dataclass(frozen=True, eq=False)
class Gymnax:
    """Steps by `step_env`, which unlike `step` computes no reset."""

    env: Any
    params: Any

    @property
    def action_space(self) -> Any:
        return spaces.converted(self.env.action_space(self.params))

    @property
    def observation_space(self) -> Any:
        return spaces.converted(self.env.observation_space(self.params))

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
            if "final_observation" not in info:
                raise NoFinalObservationError
            flags = [info.get("terminated", flags[0]), info.get("truncated", False)]
        return TimeStep(observation, state, reward, *flags), info.get("final_observation")


def is_plain(env: Any) -> bool:
    """Whether `reset_env` and `step_env` are all there is to it."""
    return (
        isinstance(env, base.Environment)
        and type(env).step is base.Environment.step
        and type(env).reset is base.Environment.reset
        and not {"step", "reset"} & vars(env).keys()
    )


def adapted(env: Any, params: Any) -> Gymnax:
    return Gymnax(env, params) if is_plain(env) else WrappedGymnax(env, params)
