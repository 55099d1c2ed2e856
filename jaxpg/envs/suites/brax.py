"""Brax."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from brax import envs

from jaxpg.envs.suites.simulators import Simulation, Simulator, simulation, with_gravity
from jaxpg.envs.variants import variant

_EPISODE_LENGTH = 1000  # that `envs.create` gives


class Adapter(Simulator):
    base = envs.Env

    @staticmethod
    def ids() -> Iterable[str]:
        return envs._envs

    @staticmethod
    def make(env_id: str) -> Any:
        return envs.get_environment(env_id)

    @staticmethod
    def default_params(env: Any) -> Simulation:
        return simulation(env, getattr(env, "sys", None), _EPISODE_LENGTH)

    def simulating(self, env: Any) -> Any:
        if (system := self.params.model) is None:
            return env
        gravity = with_gravity(system.gravity, self.params.gravity)
        return variant(env, sys=system.tree_replace({"gravity": gravity, "opt.gravity": gravity}))

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        return self.rendered([state.pipeline_state for state in states])
