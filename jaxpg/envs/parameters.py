"""An environment's parameters, from the forms in which people give them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg import checks
from jaxpg.envs.time_limit import countable

LIMIT = "max_steps_in_episode"


def _like_default(name: str, value: Any, default: Any) -> Any:
    """A parameter as it was typed, in the form that the environment's own default has."""
    if isinstance(value, list | tuple):
        return value if isinstance(default, list | tuple) else jnp.asarray(value)
    if not isinstance(value, str | int | float) or not isinstance(default, int | float):
        return value
    if isinstance(default, bool):
        return checks.flag(name, value)
    number = checks.number(name, value)
    return int(number) if isinstance(default, int) and number.is_integer() else number


def field_name(params: Any, spelling: str) -> str:
    if not dataclasses.is_dataclass(params):
        raise ValueError(f"the environment has no env_params in which to set {spelling}")
    return checks.choice("env_params field", spelling, [x.name for x in dataclasses.fields(params)])


def named_in(params: Any, settings: Any) -> dict[str, Any]:
    """A dict's entries by the fields that they spell. Anything else has none."""
    entries = settings.items() if isinstance(settings, Mapping) else ()
    return {field_name(params, spelling): value for spelling, value in entries}


def changed(params: Any, changes: Mapping[str, Any]) -> Any:
    """An environment's parameters, with some fields set to values as people type them."""
    for spelling, value in changes.items():
        name = field_name(params, spelling)
        value = _like_default(f"env_params.{name}", value, getattr(params, name))
        value = countable(value) if name == LIMIT else value
        if name == LIMIT and is_placeholder(value):
            value = np.int32(value)  # asked for by name, so it must not look inherited
        params = dataclasses.replace(params, **{name: value})
    return params


def with_limit(params: Any, limit: Any) -> Any:
    return dataclasses.replace(params, **{LIMIT: limit})


def bound(default: Any, given: Any) -> Any:
    """The environment's parameters, from None, a dict of changes, or the parameters themselves."""
    if given is None or (isinstance(given, Mapping) and not given):
        return default
    if isinstance(given, Mapping) and not isinstance(default, Mapping | None):
        return changed(default, given)
    if not dataclasses.is_dataclass(default):
        return given
    names = [field.name for field in dataclasses.fields(default)]
    if missing := [name for name in names if not hasattr(given, name)]:
        raise TypeError(
            f"env_params must be this environment's parameters, or a dict of fields to change, "
            f"but {given!r:.60} has no {missing[0]}"
        )
    return given


def is_placeholder(limit: Any) -> bool:
    """Whether this may be the limit that gymnax's base classes supply."""
    return type(limit) is int and limit == 1


def shape_mismatch(default: Any, params: Any) -> str | None:
    """Describes the first field whose shape differs from that of the environment's default."""
    for field in dataclasses.fields(default) if dataclasses.is_dataclass(default) else ():
        found, usual = (
            [np.shape(leaf) for leaf in jax.tree.leaves(getattr(x, field.name))]
            for x in (params, default)
        )
        if len(found) == len(usual) == 1 and found != usual:
            return f"env_params.{field.name} has shape {found[0]}, but its default has {usual[0]}"
    return None
