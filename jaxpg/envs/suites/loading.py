"""Finds a suite's adapter and its environments, or says how to install it."""

import difflib
import shlex
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module, metadata
from typing import Any

import jax

from jaxpg import env_ids
from jaxpg.envs.suites.base import Suite


def install_line(suite: str) -> str:
    """For what the extra of that name holds."""
    entries = (entry.partition(";") for entry in metadata.requires("jaxpg") or ())
    wanted = [name.strip() for name, _, marker in entries if suite in marker]
    return shlex.join(["pip", "install", *wanted])


@cache
def adapter(suite: str) -> type[Suite]:
    try:
        # Suites make arrays and print as they load, and this may be inside `jit`, or under --json.
        with jax.core.eval_context(), redirect_stdout(sys.stderr):
            import_module(env_ids.SUITES[suite])
            return import_module(f"jaxpg.envs.suites.{suite}").Adapter
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. Get the extra jaxpg[{suite}]: {install_line(suite)}",
            name=error.name,
        ) from error


def suite_of(env: Any) -> str | None:
    """The suite whose base class this environment has."""
    packages = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    owners = [suite for suite, package in env_ids.SUITES.items() if package in packages]
    return next((suite for suite in owners if isinstance(env, adapter(suite).base)), None)


def canonical_id(suite: str, typed: str) -> str:
    known = sorted(adapter(suite).ids())
    if found := env_ids.find(suite, typed, known):
        return found
    lower = {env_id.lower(): env_id for env_id in known}
    nearest = [x for x in lower if typed and typed.lower() in x]
    if nearest := nearest or difflib.get_close_matches(typed.lower(), lower, n=1, cutoff=0.7):
        advice = f"did you mean '{suite}/{lower[nearest[0]]}'?"
    else:
        advice = f"choose from {', '.join(known)}"
    raise ValueError(f"unknown environment {typed!r} in {suite}; {advice}")


@cache
def make(suite: str, env_id: str) -> tuple[Any, Any]:
    """The environment, and its parameters."""
    with jax.core.eval_context(), redirect_stdout(sys.stderr):
        made = adapter(suite).make(env_id)
        return made if isinstance(made, tuple) else (made, adapter(suite).default_params(made))
