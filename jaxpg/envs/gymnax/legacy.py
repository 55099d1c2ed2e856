"""Environments and wrappers written for gymnax 0.0.x, whose one flag includes the time limit.

Each step is also taken with that limit one higher. An episode that would then have gone on was
truncated, and that step shows the observation which an automatic reset hides.
"""

import dataclasses
from contextlib import suppress
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, PyTree

from jaxpg.envs.gymnax import adapter, placeholder
from jaxpg.envs.parameters import LIMIT
from jaxpg.envs.protocol import NO_LIMIT, TimeStep
from jaxpg.envs.task import if_ended
from jaxpg.envs.time_limit import TimeLimit
from jaxpg.envs.variants import variant

_LIMIT_NAMES = LIMIT, "max_timesteps", "max_steps", "max_episode_steps", "max_episode_length"


def _wrapped_in(env: Any) -> str | None:
    """The attribute in which a wrapper keeps its gymnax environment."""
    for name in "_env", "env":
        if callable(getattr(getattr(env, "__dict__", {}).get(name), "action_space", None)):
            return name
    return None


def _innermost(env: Any) -> Any:
    return _innermost(getattr(env, name)) if (name := _wrapped_in(env)) else env


def _defines_is_terminal(env: Any) -> bool:
    """And not, in the same class or a later one, `is_terminated`."""
    names = ({"is_terminal", "is_terminated"} & vars(cls).keys() for cls in type(env).__mro__)
    return next(filter(None, names), None) == {"is_terminal"}


def is_evident(env: Any, params: Any) -> bool:
    return not hasattr(params, LIMIT) or _defines_is_terminal(_innermost(env))


def is_symptom(error: Exception) -> bool:
    """Whether this is what comes of running such code as if it were for gymnax 1."""
    return (
        isinstance(error, adapter.NoFinalObservationError)
        or (isinstance(error, AttributeError) and error.name == "time")
        or (isinstance(error, ValueError) and "values to unpack" in str(error))
    )


def _limits(holder: Any) -> dict[str, Any]:
    def is_limit(x: Any) -> bool:
        return x > 0 if isinstance(x, int | float) else hasattr(x, "ndim")

    found = {name: getattr(holder, name, None) for name in _LIMIT_NAMES}
    return {name: x for name, x in found.items() if is_limit(x)}


def _one_higher(holder: Any) -> dict[str, Any]:
    return {name: limit + 1 for name, limit in _limits(holder).items()}


@dataclasses.dataclass(frozen=True, eq=False)
class _Returning:
    """An environment whose `step` gives as many values as the wrapper around it unpacks."""

    wrapped: Any
    count: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def step(self, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        observation, state, reward, *flags, info = self.wrapped.step(*args, **keywords)
        flags = [reduce(jnp.logical_or, flags)] if self.count == 5 else [*flags, False][:2]
        return observation, state, reward, *flags, info


def _runnable(env: Any, values: int, *, raised: bool) -> Any:
    """A copy that works with gymnax 1's base class. The user's wrappers unpack so many `values`."""
    if name := _wrapped_in(env):
        is_gymnaxs = type(env).__module__.startswith("gymnax.")
        inner = _runnable(getattr(env, name), values, raised=raised)
        return variant(env, **{name: _Returning(inner, 6 if is_gymnaxs else values)})
    env = variant(env, **_one_higher(env)) if raised else env

    def is_truncated(state: PyTree, params: Any) -> Any:
        if isinstance(env, Environment) and not _defines_is_terminal(env):
            with suppress(AttributeError):  # it has no time, or no limit
                return env.is_truncated(state, params)
        return False

    methods = {"is_terminated": env.is_terminal} if _defines_is_terminal(env) else {}
    return variant(env, is_truncated=is_truncated, **methods)


@dataclasses.dataclass(frozen=True, eq=False)
class _Legacy(adapter.Gymnax):
    values: int

    @property
    def max_steps(self) -> Any:
        declared = _limits(self.params)
        if placeholder.is_inherited(self.env, self.params):
            del declared[LIMIT]
        return [*declared.values(), *_limits(_innermost(self.env)).values(), NO_LIMIT][0]

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        env = _runnable(self.env, self.values, raised=False)
        return (env.reset_env if adapter.is_plain(self.env) else env.reset)(key, self.params)

    def _step(self, *arguments: Any, raised: bool) -> TimeStep:
        env, params = _runnable(self.env, self.values, raised=raised), self.params
        if raised and dataclasses.is_dataclass(params):
            params = dataclasses.replace(params, **_one_higher(params))  # type: ignore[type-var]
        step = env.step_env if adapter.is_plain(self.env) else env.step
        observation, state, reward, *flags, _ = step(*arguments, params)
        return TimeStep(observation, state, reward, reduce(jnp.logical_or, flags))

    def step(self, key: Array, state: PyTree, action: Array) -> TimeStep:
        step = longer = self._step(key, state, action, raised=False)
        if _limits(self.params) or _limits(_innermost(self.env)):
            with suppress(TypeError, ValueError):  # the limit is also the size of an array
                longer = self._step(key, state, action, raised=True)
        if not adapter.is_plain(self.env):
            step = step._replace(observation=if_ended(step, longer.observation, step.observation))
        terminated = jnp.logical_and(step.terminated, longer.terminated)
        truncated = jnp.logical_xor(step.terminated, terminated)
        if _keeps_time(self.env, step.state):
            truncated |= step.state.time >= self.max_steps
        return step._replace(terminated=terminated, truncated=truncated)


def _keeps_time(env: Any, state: PyTree) -> bool:
    return adapter.is_plain(env) and hasattr(state, "time")


def adapted(env: Any, params: Any, values: int) -> Any:
    legacy = _Legacy(env, params, values)
    _, state = jax.eval_shape(legacy.reset, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return legacy if _keeps_time(env, state) else TimeLimit(legacy)
