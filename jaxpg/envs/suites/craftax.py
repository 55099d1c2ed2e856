"""Craftax."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import jax
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset, EnvironmentNoAutoReset
from jaxtyping import Array, PyTree

from jaxpg.envs.protocol import LONGEST, TimeStep
from jaxpg.envs.suites.base import Suite


class Adapter(Suite):
    base, limit_field = EnvironmentAutoReset | EnvironmentNoAutoReset, "max_timesteps"

    @staticmethod
    def ids() -> Iterable[str]:
        return [
            f"Craftax-{game}{x}-v1" for game in ("", "Classic-") for x in ("Symbolic", "Pixels")
        ]

    @staticmethod
    def make(env_id: str) -> Any:
        return make_craftax_env_from_name(env_id, auto_reset=False)

    @staticmethod
    def default_params(env: Any) -> Any:
        return env.default_params

    @property
    def action_space(self) -> Any:
        return self.env.action_space(self.params)

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space(self.params)

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        return self.env.reset_env(key, self.params)

    def step(self, key: Array, state: Any, action: Array) -> TimeStep:
        unlimited = self.params.replace(max_timesteps=LONGEST)  # which affects only the flag
        return TimeStep(*self.env.step_env(key, state, action, unlimited)[:4])

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        game = type(states[0]).__module__.split(".")[1]  # Classic, or the full one
        renderer = import_module(f"craftax.{game}.renderer")
        draw = jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))
        return (np.asarray(draw(state), np.uint8) for state in states)
