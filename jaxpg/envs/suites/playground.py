"""MuJoCo Playground."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from brax.envs.wrappers.training import EpisodeWrapper
from jaxtyping import PyTree
from mujoco_playground import MjxEnv, registry

from jaxpg.envs.protocol import LONGEST
from jaxpg.envs.suites import simulators
from jaxpg.envs.suites.simulators import Simulation, Simulator
from jaxpg.envs.variants import variant


class Adapter(Simulator):
    base = MjxEnv

    @staticmethod
    def ids() -> Iterable[str]:
        return registry.ALL_ENVS

    @staticmethod
    def make(env_id: str) -> Any:
        return registry.load(env_id, config_overrides={"impl": "jax"})

    @staticmethod
    def default_params(env: Any) -> Simulation:
        if env.mjx_model.impl.value != "jax":
            raise ValueError(
                f"this Playground environment runs on {env.mjx_model.impl.value}, and jaxpg needs "
                'JAX: load it with config_overrides={"impl": "jax"}'
            )
        config = env.unwrapped._config
        steps = -(-config.get("episode_length", 1000) // config.get("action_repeat", 1))
        return simulators.simulation(env, env.mjx_model, steps)

    def simulating(self, env: Any) -> Any:
        model, repeat = self.params.model, env._config.get("action_repeat", 1)
        gravity = simulators.with_gravity(model.opt.gravity, self.params.gravity)
        model = model.tree_replace({"opt.gravity": gravity})
        env = variant(env, mjx_model=model, _mjx_model=model)
        is_repeated = repeat == 1 or simulators.episode_wrapper(self.env)
        return env if is_repeated else EpisodeWrapper(env, LONGEST, repeat)

    def observed(self, state: Any) -> PyTree:
        """A policy must not see what the robot has no sensor for."""
        if isinstance(state.obs, Mapping) and "state" in state.obs:
            return {name: x for name, x in state.obs.items() if name != "privileged_state"}
        return state.obs

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        return self.rendered(states)
