"""Navix."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import navix
import numpy as np
from jaxtyping import Array, PyTree
from navix import observations
from navix.rendering.cache import RenderingCache

from jaxpg.envs.protocol import TimeStep
from jaxpg.envs.spaces import Box, Discrete
from jaxpg.envs.suites.base import Limit, Suite

_OF_LABELS = (
    observations.symbolic,
    observations.symbolic_first_person,
    observations.categorical,
    observations.categorical_first_person,
)
_LABELS = 11  # MiniGrid's kinds of object, which outnumber its colours and states


class Adapter(Suite):
    base = navix.Environment

    @staticmethod
    def ids() -> Iterable[str]:
        return navix.registry()

    @staticmethod
    def make(env_id: str) -> Any:
        return navix.make(env_id)

    @staticmethod
    def default_params(env: Any) -> Limit:
        return Limit(env.max_steps)

    @property
    def action_space(self) -> Discrete:
        return Discrete(len(self.env.action_set))

    @property
    def observation_space(self) -> Any:
        if self.env.observation_fn in _OF_LABELS:  # some of which are declared as pixels are
            return Discrete(_LABELS)
        space = self.env.observation_space
        low, high = np.asarray(space.minimum), np.asarray(space.maximum)
        is_labels = isinstance(space, navix.spaces.Discrete) and high.max() < 128
        return (
            Discrete(int(high.max()) + 1) if is_labels else Box(low, high, space.shape, space.dtype)
        )

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        timestep = self.env.reset(key)
        if self.env.observation_fn in _OF_LABELS:  # the cached picture is most of the state
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return timestep.observation, timestep

    def step(self, key: Array, timestep: Any, action: Array) -> TimeStep:
        # Its `step` adds only the reset that follows an episode's end.
        timestep = self.env.replace(max_steps=self.max_steps)._step(timestep, action)
        flags = timestep.is_termination(), timestep.is_truncation()
        return TimeStep(timestep.observation, timestep, timestep.reward, *flags)

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        draw = jax.jit(lambda x: observations.rgb(x.replace(cache=RenderingCache.init(x.grid))))
        return (np.asarray(draw(timestep.state)) for timestep in states)
