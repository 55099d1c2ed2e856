"""The ranges that `randomize` gives for an environment's parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg import checks
from jaxpg.envs import parameters


class Range(NamedTuple):
    low: Any
    high: Any  # which whole numbers include
    shape: tuple[int, ...]
    is_whole: bool


def limit_refusal(name: str) -> ValueError:
    return ValueError(f"randomize cannot draw {name}, which sets array sizes: fix it in env_params")


def _range(params: Any, name: str, bounds: Any) -> Range:
    field, title = (
        next(x for x in dataclasses.fields(params) if x.name == name),
        f"randomize.{name}",
    )
    nominal = getattr(params, name)
    is_numeric = isinstance(nominal, int | float | np.ndarray | np.number | jax.Array)
    if not (is_numeric and field.metadata.get("pytree_node", True)) or isinstance(nominal, bool):
        raise TypeError(f"{title} cannot be drawn from a range: it is static, or not a number")
    is_sequence = isinstance(bounds, list | tuple) or getattr(bounds, "ndim", 0) > 0
    if not is_sequence or len(bounds) != 2:
        raise ValueError(
            f"{title} must be a pair (low, high), not {bounds!r:.60}; env_params takes fixed values"
        )
    low, high = (checks.real(title, x) for x in bounds)
    known = [x for x in (low, high) if isinstance(x, float)]  # and not traced
    if len(known) == 2 and low > high:
        raise ValueError(f"{title} must be (low, high), but {low:g} is above {high:g}")
    is_integer = jnp.issubdtype(jnp.result_type(nominal), jnp.integer)
    is_whole = is_integer and field.type not in (float, "float") and all(x % 1 == 0 for x in known)
    return Range(low, high, jnp.shape(nominal), is_whole)


def checked(params: Any, given: Mapping[str, Any], limit_field: str) -> dict[str, Range]:
    named = parameters.named_in(params, given)
    if len(named) < len(given):
        raise ValueError("randomize names the same field twice")
    if limit_field in named:
        raise limit_refusal(limit_field)
    return {name: _range(params, name, named[name]) for name in sorted(named)}


def draw(key: Array, ranges: Mapping[str, Range]) -> dict[str, Array]:
    """Uniformly, and for an array each entry by itself."""

    def one(key: Array, low: Any, high: Any, shape: tuple[int, ...], is_whole: bool) -> Array:
        if is_whole:
            return jax.random.randint(key, shape, jnp.int32(low), jnp.int32(high) + 1)
        return jax.random.uniform(key, shape, minval=low, maxval=high)

    keys = jax.random.split(key, len(ranges))
    return {name: one(key, *ranges[name]) for name, key in zip(ranges, keys, strict=True)}
