"""XLand-MiniGrid."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xminigrid
from jaxtyping import Array, PyTree
from xminigrid import wrappers
from xminigrid.core.constants import NUM_COLORS, NUM_LAYERS, NUM_TILES
from xminigrid.environment import Environment

from jaxpg.envs.protocol import TimeStep
from jaxpg.envs.spaces import Discrete
from jaxpg.envs.suites.base import Suite, rewrapped

_LABELS = Discrete(max(NUM_TILES, NUM_COLORS))
_CODES = Discrete(15)  # of goals and rules, which also name tiles and colours
_LEFT_OUT = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper


class Adapter(Suite):
    base, limit_field = Environment, "max_steps"

    @staticmethod
    def ids() -> Iterable[str]:
        return xminigrid.registered_environments()

    @staticmethod
    def make(env_id: str) -> Any:
        return xminigrid.make(env_id)

    @staticmethod
    def default_params(env: Any) -> Any:
        return env.default_params()

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.env.num_actions(self.params))

    @property
    def observation_space(self) -> Any:
        shape = self.env.observation_shape(self.params)
        view = shape["img"] if isinstance(shape, Mapping) else shape
        space = _LABELS if view[-1] == NUM_LAYERS else None  # or else pixels
        if isinstance(shape, Mapping):
            return {"img": space, "goal_encoding": _CODES, "rule_encoding": _CODES}
        return space

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        timestep = self.env.reset(self.params, key)
        return timestep.observation, timestep

    def step(self, key: Array, timestep: Any, action: Array) -> TimeStep:
        env = rewrapped(self.env, "_env", lambda x: x._env if isinstance(x, _LEFT_OUT) else x)
        timestep = env.step(self.params, timestep, action)
        terminated = timestep.last() & (timestep.discount == 0)
        flags = terminated, timestep.last() & ~terminated
        return TimeStep(timestep.observation, timestep, timestep.reward, *flags)

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        params = self.params.replace(render_mode="rgb_array")
        return (self.env.render(params, timestep) for timestep in states)
