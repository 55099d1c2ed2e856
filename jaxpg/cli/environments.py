"""Finds the environment that ENV names: an id, or `module:function` for a user's own."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxpg import env_ids
from jaxpg.presets import Preset
from jaxpg.runs.record import Record

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm


def is_own(name: str) -> bool:
    return ":" in name


def import_environment(name: str) -> tuple[Any, Any]:
    """Call `module:function`, which returns an environment or an (env, env_params) pair."""
    module, _, function = name.rpartition(":")
    folder = ""
    if module.endswith(".py") or os.sep in module:
        folder, module = os.path.split(os.path.expanduser(module.removesuffix(".py")))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        make = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import the environment {name}: {error}") from error
    made = make() if callable(make) else make
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not hasattr(env, "step"):
        raise TypeError(
            f"{name} must return an environment or an (env, env_params) pair, not {made!r:.60}"
        )
    return env, params


def _changed(params: Any, changes: Mapping[str, Any]) -> Any:
    from jaxpg.envs import parameters

    if isinstance(params, Mapping | None):
        return {**(params or {}), **changes}
    return parameters.changed(params, changes)


def env_keywords(preset: Preset) -> dict[str, Any]:
    """The `env` and `env_params` to build the preset with. This starts JAX."""
    from jaxpg.envs.resolve import canonical_id

    is_id = not is_own(preset.env)
    env, params = (canonical_id(preset.env), None) if is_id else import_environment(preset.env)
    return {"env": env, "env_params": _changed(params, preset.options.get("env_params", {}))}


def rebuild(record: Record, env: str | None, **keywords: Any) -> "Algorithm":
    """A saved run's algorithm. A user's own environment is imported only if `env` names it."""
    if "env" not in record.own:
        if env is not None and not env_ids.same(env, record.env):
            raise ValueError(f"--env is for a run on your own environment, not on {record.env}")
        return record.build(**keywords)
    if env is None or not is_own(env):
        raise ValueError(
            f"this run is on your own environment ({record.env}), and opening a run imports "
            "nothing: name it again, with --env module:function"
        )
    keywords["env"], params = import_environment(env)
    if "env_params" in record.own:
        keywords["env_params"] = _changed(params, keywords.get("env_params", {}))
    return record.build(**keywords)


def rebuild_to_play(record: Record, env: str | None, **keywords: Any) -> "Algorithm":
    """REINFORCE's state does not depend on its batch, which need not fit this machine."""
    if record.algo == "reinforce":
        keywords |= {"num_envs": 1, "horizon": 1}
    return rebuild(record, env, **keywords)
