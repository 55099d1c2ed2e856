"""One view of any gymnax environment: built in, wrapped, or a user's own."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jaxtyping import Array, PyTree

from jaxpg import checks


class Outcome(NamedTuple):
    observation: PyTree
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    final_observation: PyTree  # before any reset; None unless the step may reset


def canonical_id(name: str) -> str:
    """The registered gymnax id that `name` spells, in any letter case."""
    return checks.choice("environment", name, gymnax.registered_envs)


@cache
def _make(env_id: str) -> Any:
    # gymnax caches its traces by environment object, so one object serves every caller.
    return gymnax.make(env_id)[0]


def _cast(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jax.lax.convert_element_type(x, y.dtype), tree, like)


def _overridden(params: Any, overrides: Mapping[str, Any]) -> Any:
    names = [field.name for field in dataclasses.fields(params)]
    changes = {
        checks.choice("env_params field", name, names): (
            jnp.asarray(value) if isinstance(value, list | tuple) else value
        )
        for name, value in overrides.items()
    }
    return dataclasses.replace(params, **changes)


class Task:
    """An environment bound to its parameters, whose arrays keep one dtype from step to step."""

    def __init__(self, env: Any, params: Any = None) -> None:
        self.env = _make(canonical_id(env)) if isinstance(env, str) else env
        if isinstance(self.env, type) or not hasattr(self.env, "action_space"):
            raise TypeError(
                f"env must be a gymnax id or an environment object, not {env!r:.80}; "
                "gymnax.make returns the pair (env, env_params)"
            )
        if params is None:
            params = self.env.default_params
        elif isinstance(params, Mapping) and dataclasses.is_dataclass(self.env.default_params):
            params = _overridden(self.env.default_params, params)
        self.params = params
        self.action_space = self.env.action_space(params)
        if not isinstance(self.action_space, spaces.Discrete | spaces.Box):
            raise ValueError(
                f"unsupported action space {type(self.action_space).__name__}: "
                "jaxpg handles Discrete and Box"
            )
        self.discrete = isinstance(self.action_space, spaces.Discrete)
        if not self.discrete and not jnp.issubdtype(self.action_space.dtype, jnp.floating):
            raise ValueError("unsupported action space: a Box must hold floats; use Discrete")
        # Wrappers forward `step_env` to what they wrap, so calling it would skip them.
        self._is_plain = (
            isinstance(self.env, Environment)
            and type(self.env).step is Environment.step
            and type(self.env).reset is Environment.reset
            and not {"step", "reset"} & vars(self.env).keys()
        )

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or of continuous dimensions."""
        return int(self.action_space.n) if self.discrete else math.prod(self.action_space.shape)

    @property
    def action_shape(self) -> jax.ShapeDtypeStruct:
        """An action as a distribution draws it."""
        if self.discrete:
            return jax.ShapeDtypeStruct((), jnp.int32)
        return jax.ShapeDtypeStruct((self.action_size,), jnp.result_type(float))

    @property
    def limit(self) -> Any:
        """The environment's step limit. It may be a tracer."""
        return self.params.max_steps_in_episode

    def horizon(self, requested: int | None) -> int:
        """The number of steps that whole episodes are recorded for."""
        if isinstance(self.limit, jax.core.Tracer):
            if requested is None:
                raise ValueError(
                    "env_params.max_steps_in_episode is traced, but it sets array sizes: "
                    "keep it a Python number, or pass horizon="
                )
            return checks.count("horizon", requested)
        limit = checks.count("env_params.max_steps_in_episode", self.limit)
        horizon = limit if requested is None else checks.count("horizon", requested)
        if horizon > limit:
            raise ValueError(
                f"horizon={horizon} exceeds the environment's limit of {limit} steps; "
                "raise max_steps_in_episode in env_params"
            )
        return horizon

    @cached_property
    def shapes(self) -> tuple[PyTree, PyTree]:
        """The (observation, state) shapes, in dtypes that hold both a reset and a step."""

        def reset_then_step() -> tuple[PyTree, PyTree]:
            first = jax.tree.map(jnp.asarray, self._reset(jax.random.key(0)))
            action = jnp.zeros_like(self.action_shape)
            second = self._step(jax.random.key(1), first[1], action)[:2]
            return jax.tree.map(
                lambda a, b: jnp.zeros(jnp.shape(a), jnp.result_type(a, b)), first, second
            )

        return jax.eval_shape(reset_then_step)

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return _cast(self._reset(key), self.shapes)

    def step(self, key: Array, state: PyTree, action: Array, restart: bool) -> Outcome:
        """One transition. Unless `restart` is set, what follows an episode's end is arbitrary."""
        resets_here = restart and self._is_plain
        if resets_here:
            key, reset_key = jax.random.split(key)
        observation, state, reward, terminated, truncated, final = self._step(key, state, action)
        after = _cast((observation, state), self.shapes)
        if restart and final is None:
            raise ValueError("the environment's step must give info['final_observation']")
        if resets_here:
            ended = jnp.logical_or(terminated, truncated)
            after = jax.tree.map(lambda a, b: jnp.where(ended, a, b), self.reset(reset_key), after)
        return Outcome(
            *after,
            jnp.asarray(reward, jnp.result_type(float)).reshape(()),
            jnp.asarray(terminated, bool).reshape(()),
            jnp.asarray(truncated, bool).reshape(()),
            _cast(final, self.shapes[0]) if restart else None,
        )

    def to_env(self, action: Array) -> Array:
        """A drawn action as the environment takes it: in its shape, dtype and bounds."""
        space = self.action_space
        if not self.discrete:
            action = jnp.clip(action.reshape(space.shape), space.low, space.high)
        return action.astype(jax.dtypes.canonicalize_dtype(space.dtype))

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return tuple((self.env.reset_env if self._is_plain else self.env.reset)(key, self.params))

    def _step(self, key: Array, state: PyTree, action: Array) -> Outcome:
        arguments = key, state, self.to_env(action), self.params
        if self._is_plain:
            observation, state, reward, terminated, _ = self.env.step_env(*arguments)
            truncated = self.env.is_truncated(state, self.params)
            return Outcome(observation, state, reward, terminated, truncated, observation)
        observation, state, reward, *flags, info = self.env.step(*arguments)
        if len(flags) == 1:  # gymnax's legacy wrapper merges the two, and keeps them in `info`
            flags = [info.get("terminated", flags[0]), info.get("truncated", False)]
        return Outcome(observation, state, reward, *flags[:2], info.get("final_observation"))


def as_task(env: Any, env_params: Any = None) -> Task:
    return env if isinstance(env, Task) else Task(env, env_params)
