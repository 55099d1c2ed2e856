"""Jumanji."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import jumanji
import numpy as np
from jaxtyping import Array, PyTree
from jumanji import specs, wrappers

from jaxpg.envs.protocol import NO_LIMIT, TimeStep
from jaxpg.envs.spaces import Box, Discrete
from jaxpg.envs.suites.base import Limit, Suite, rewrapped
from jaxpg.envs.variants import variant

# Those that have no time limit, and cannot go on for longer than this.
_LONGEST_EPISODES: dict[str, Callable[[Any], int]] = {
    "BinPack": lambda env: env.generator.max_num_items,
    "CVRP": lambda env: 2 * env.num_nodes,
    "FlatPack": lambda env: env.num_blocks,
    "GraphColoring": lambda env: env.num_nodes,
    "Knapsack": lambda env: env.num_items,
    "Minesweeper": lambda env: env.num_rows * env.num_cols,
    "Sudoku": lambda env: 81,
    "TSP": lambda env: env.num_cities,
}
_LEFT_OUT = wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper, wrappers.VmapWrapper


def _space(spec: Any, max_steps: Any) -> Any:
    if not isinstance(spec, specs.Array):
        parts = {name: _space(part, max_steps) for name, part in spec._specs.items()}
        return parts | {"step_count": Box(0, max_steps, ())}  # which some declare as a label
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(int(spec.num_values), spec.dtype)
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return Box(np.asarray(low), np.asarray(high), spec.shape, spec.dtype)


class Adapter(Suite):
    base = jumanji.Environment

    @staticmethod
    def ids() -> Iterable[str]:
        return jumanji.registered_environments()

    @staticmethod
    def make(env_id: str) -> Any:
        return jumanji.make(env_id)

    @staticmethod
    def default_params(env: Any) -> Limit:
        longest = _LONGEST_EPISODES.get(type(env.unwrapped).__name__, lambda _: NO_LIMIT)
        return Limit(getattr(env.unwrapped, "time_limit", None) or longest(env.unwrapped))

    @property
    def observation_space(self) -> Any:
        return _space(self.env.observation_spec, self.default_params(self.env).max_steps_in_episode)

    @property
    def action_space(self) -> Any:
        spec = self.env.action_spec
        if isinstance(spec, specs.DiscreteArray) or jnp.issubdtype(spec.dtype, jnp.floating):
            return _space(spec, None)
        sizes = np.broadcast_to(np.asarray(spec.maximum) + 1, spec.shape).ravel()
        if not isinstance(spec, specs.MultiDiscreteArray):  # MultiCVRP declares one too many
            mask = getattr(self.env.observation_spec, "action_mask", None)
            sizes = sizes.clip(max=mask.shape[-1] if mask else None)
        return tuple(Discrete(int(size), spec.dtype) for size in sizes)

    def _limited_to(self, steps: Any) -> Any:
        def change(env: Any) -> Any:
            if isinstance(env, _LEFT_OUT):
                return env._env
            return variant(env, time_limit=steps) if "time_limit" in vars(env) else env

        return rewrapped(self.env, "_env", change)

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        state, timestep = self._limited_to(self.max_steps).reset(key)
        return timestep.observation, state

    def step(self, key: Array, state: Any, action: Array) -> TimeStep:
        action = action.reshape(self.env.action_spec.shape)
        following, timestep = self._limited_to(self.max_steps).step(state, action)
        # Most report their time limit as a termination. With a later one, they would go on.
        longer = timestep
        if hasattr(self.env.unwrapped, "time_limit"):
            _, longer = self._limited_to(self.max_steps + 1).step(state, action)
        terminated = longer.last() & (longer.discount == 0).all()
        reward = timestep.reward.sum()  # of a team
        truncated = timestep.last() & ~terminated
        return TimeStep(timestep.observation, following, reward, terminated, truncated)

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        from matplotlib import pyplot

        pyplot.switch_backend("agg")
        for state in states:
            with warnings.catch_warnings(action="ignore"), pyplot.rc_context({"figure.dpi": 50}):
                self.env.render(state)
            canvas: Any = pyplot.gcf().canvas
            yield np.array(canvas.buffer_rgba())
        self.env.close()
