"""Finds the adapter for whatever a user passes as `env`."""

from collections.abc import Mapping
from typing import Any

from jaxpg import env_ids
from jaxpg.envs.gymnax import registry
from jaxpg.envs.gymnax.task import of_any_version
from jaxpg.envs.randomized import RandomizedTask
from jaxpg.envs.suites import loading
from jaxpg.envs.suites.task import SuiteTask
from jaxpg.envs.task import Task
from jaxpg.envs.time_limit import TimeLimit

_PROTOCOL = "action_space", "max_steps", "reset", "step"


def canonical_id(name: str) -> str:
    """The registered id that `name` spells, with its suite unless that is gymnax."""
    suite, typed = env_ids.split(name)
    if suite == "gymnax":
        return registry.canonical_id(typed)
    return f"{suite}/{loading.canonical_id(suite, typed)}"


def _not_an_environment(env: Any, advice: str) -> TypeError:
    return TypeError(f"env must be an id or an environment, not {env!r:.80}; {advice}")


def _nominal_task(env: Any, env_params: Any) -> Task:
    if isinstance(env, str):
        suite, env_id = env_ids.split(canonical_id(env))
        if suite != "gymnax":
            return SuiteTask(suite, *loading.make(suite, env_id), env_params)
        env = registry.make(env_id)
    if isinstance(env, type):
        raise _not_an_environment(env, "pass an instance of the class")
    if owner := loading.suite_of(env):
        return SuiteTask(owner, env, loading.adapter(owner).default_params(env), env_params)
    if callable(getattr(env, "action_space", None)):
        return of_any_version(env, env_params)
    if missing := [name for name in _PROTOCOL if not hasattr(env, name)]:
        if isinstance(env, tuple):
            raise _not_an_environment(
                env, "gymnax.make returns the pair (env, env_params), as XLand's does"
            )
        raise _not_an_environment(
            env,
            "it must be written in JAX: one of a suite that jaxpg knows, one with gymnax's "
            f"interface, or a jaxpg.envs.Environment, and it has no {missing[0]}",
        )
    if env_params not in (None, {}):
        raise ValueError(
            "env_params is for gymnax's environments and the suites': give yours its own when made"
        )
    return Task(lambda _: TimeLimit(env), env)


def as_task(env: Any, env_params: Any = None, randomize: Any = None) -> Task:
    task = env if isinstance(env, Task) else _nominal_task(env, env_params)
    is_fixed = randomize is None or (isinstance(randomize, Mapping) and not randomize)
    return task if is_fixed else RandomizedTask(task, randomize)
