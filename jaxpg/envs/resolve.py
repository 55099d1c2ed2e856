"""Finds the adapter for whatever a user passes as `env`."""

from typing import Any

from jaxpg.envs.gymnax import registry
from jaxpg.envs.gymnax.task import GymnaxTask
from jaxpg.envs.task import Task
from jaxpg.envs.time_limit import TimeLimit

_PROTOCOL = "action_space", "max_steps", "reset", "step"


def _not_an_environment(env: Any, advice: str) -> TypeError:
    return TypeError(f"env must be a gymnax id or an environment, not {env!r:.80}; {advice}")


def as_task(env: Any, env_params: Any = None) -> Task:
    if isinstance(env, Task):
        return env
    if isinstance(env, str):
        env = registry.make(registry.canonical_id(env))
    if isinstance(env, type):
        raise _not_an_environment(env, "pass an instance of the class")
    if callable(getattr(env, "action_space", None)):
        return GymnaxTask(env, env_params)
    if missing := [name for name in _PROTOCOL if not hasattr(env, name)]:
        if isinstance(env, tuple):
            raise _not_an_environment(env, "gymnax.make returns the pair (env, env_params)")
        raise _not_an_environment(
            env,
            "it must be written in JAX, with gymnax's interface or as a jaxpg.envs.Environment, "
            f"and it has no {missing[0]}",
        )
    if env_params not in (None, {}):
        raise ValueError("env_params is for gymnax's environments: give yours its own when made")
    return Task(TimeLimit(env), env)
