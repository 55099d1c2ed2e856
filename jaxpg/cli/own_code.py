"""Imports the environment, policy and critic that a command names as `module:function`."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxpg.presets import Preset
from jaxpg.runs.record import decoded

NETWORKS = "policy", "critic"


def is_own(name: str) -> bool:
    return ":" in name


def names_in(preset: Preset) -> dict[str, str]:
    """The user's own code that a preset from the command line names, by keyword."""
    names = {"env": preset.env} if is_own(preset.env) else {}
    return names | {kind: preset.options[kind] for kind in NETWORKS if kind in preset.options}


def _is_in(folder: str, module: ModuleType) -> bool:
    """Python keeps one module of each name, which may have come from elsewhere."""
    stem = Path(folder, *module.__name__.split("."))
    files = stem.with_suffix(".py"), stem / "__init__.py"
    return Path(module.__file__ or "").resolve() in [file.resolve() for file in files]


def _imported(kind: str, name: str) -> Any:
    module, _, function = map(str.strip, name.rpartition(":"))
    if not (module and function):
        raise ValueError(f"name the {kind} as module:function or file.py:function, not {name!r}")
    folder, is_file = "", module.endswith(".py") or os.sep in module
    if is_file:
        folder, module = os.path.split(os.path.expanduser(module.removesuffix(".py")))
    sys.path.insert(0, folder := os.path.abspath(folder))
    try:
        loaded = importlib.import_module(module)
        if is_file and not _is_in(folder, loaded):
            raise ImportError(
                f"{module} is already {loaded.__file__}: check the path, or rename it"
            )
        return getattr(loaded, function)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot import the {kind} {name}: {error}") from error


def _called(name: str, make: Any) -> Any:
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise TypeError(f"{name} is called with no arguments: {error}") from error
    return make()


def _network(kind: str, name: str) -> Any:
    """A Flax module or a `Model`: the one that is named, or what a function or class makes."""
    found = _imported(kind, name)
    is_maker = inspect.isroutine(found) or isinstance(found, type | partial)
    if (network := _called(name, found) if is_maker else found) is None:
        raise TypeError(f"{name} must return the {kind}, not None")
    return network


def _environment(name: str) -> tuple[Any, Any]:
    """Call `module:function`, which returns an environment or an (env, env_params) pair."""
    found = _imported("environment", name)
    made = _called(name, found) if callable(found) else found
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not hasattr(env, "step"):
        raise TypeError(
            f"{name} must return an environment or an (env, env_params) pair, not {made!r:.60}"
        )
    return env, params


def import_all(names: Mapping[str, str]) -> tuple[dict[str, Any], Any]:
    """The objects by their keywords, and any parameters that came with the environment."""
    objects, params = {}, None
    if "env" in names:
        objects["env"], params = _environment(names["env"])
    return objects | {x: _network(x, names[x]) for x in NETWORKS if x in names}, params


def changed(params: Any, changes: Mapping[str, Any]) -> Any:
    from jaxpg.envs import parameters

    if isinstance(params, Mapping | None):
        return {**(params or {}), **changes}
    return parameters.changed(params, changes)


def with_objects(preset: Preset) -> Preset:
    """With all that it names among its options, ready to be built. This starts JAX."""
    from jaxpg.envs.resolve import canonical_id

    objects, params = import_all(names_in(preset))
    if "env" not in objects:
        objects["env"] = canonical_id(preset.env)
    objects["env_params"] = changed(params, decoded(preset.options.get("env_params", {})))
    return replace(preset, options={**preset.options, **objects})
