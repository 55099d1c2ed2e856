"""What Brax and MuJoCo Playground share: one way of stepping, and one set of wrappers."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import EpisodeWrapper
from flax import struct
from jaxtyping import Array, PyTree

from jaxpg.envs.protocol import LONGEST, TimeStep
from jaxpg.envs.spaces import Box
from jaxpg.envs.suites.base import Suite, rewrapped
from jaxpg.envs.variants import variant

# jaxpg batches and restarts by itself. These would restart from one cached state.
_LEFT_OUT = "VmapWrapper", "AutoResetWrapper", "BraxAutoResetWrapper", "EvalWrapper"


@struct.dataclass
class Simulation:
    max_steps_in_episode: int
    gravity: float = 0.0  # downward. It takes the place of the model's
    model: Any = None  # the simulator's description of the physics


def episode_wrapper(env: Any) -> Any:
    while not isinstance(env, EpisodeWrapper | None):
        env = vars(env).get("env")
    return env


def simulation(env: Any, model: Any, episode_length: int) -> Simulation:
    if wrapper := episode_wrapper(env):
        episode_length = -(-wrapper.episode_length // wrapper.action_repeat)
    gravity = 0.0 if model is None else -float(np.asarray(model.opt.gravity)[2])
    return Simulation(episode_length, float(f"{gravity:.7g}"), model)


def with_gravity(vector: Any, gravity: Any) -> Array:
    return jnp.asarray(vector).at[2].set(-gravity)


class Simulator(Suite):
    @abstractmethod
    def simulating(self, env: Any) -> Any:
        """The environment inside any wrappers, under these parameters."""

    @property
    def _stepped(self) -> Any:
        def change(env: Any) -> Any:
            name = type(env).__name__
            if "DomainRandomization" in name:
                raise ValueError(f"{name} draws physics once, for a batch: use randomize= instead")
            if isinstance(env, EpisodeWrapper):  # it still repeats actions
                return variant(env, episode_length=LONGEST)
            if name in _LEFT_OUT:
                return env.env
            return env if "env" in vars(env) else self.simulating(env)

        return rewrapped(self.env, "env", change)

    @property
    def action_space(self) -> Box:
        return Box(-1.0, 1.0, (self.env.action_size,))

    def observed(self, state: Any) -> PyTree:
        return state.obs

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        state = self._stepped.reset(key)
        return self.observed(state), state

    def step(self, key: Array, state: Any, action: Array) -> TimeStep:
        # They write into the state's dicts, so they get new ones.
        state = self._stepped.step(jax.tree.map(lambda x: x, state), action)
        return TimeStep(self.observed(state), state, state.reward, state.done != 0)

    def rendered(self, states: list[Any]) -> Iterator[np.ndarray]:
        try:
            yield from self.env.render(states)
        except Exception as error:  # each of MuJoCo's back ends fails in its own way
            raise ValueError(
                f"MuJoCo could not draw ({error}). Without a display it needs EGL, or OSMesa and "
                "MUJOCO_GL=osmesa"
            ) from error
