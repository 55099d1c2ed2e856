"""The spaces of actions and observations, and what they say about units and encodings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxpg.masks import mask_leaves

# Larger bounds, such as the greatest float32, only stand in for infinity.
_LARGEST_BOUND = 1e18
_LARGEST_SMALL_NUMBER = 10  # networks cope with inputs up to this as they are


@dataclass(frozen=True)
class Discrete:
    """The integers from 0 to `n - 1`.

    Args:
        n: How many there are.
        dtype: That in which the environment takes them.
    """

    n: int
    dtype: Any = np.int32


@dataclass(frozen=True, eq=False)
class Box:
    """Arrays between two bounds.

    Args:
        low: A number or an array, which broadcasts to `shape`. It may be minus infinity.
        high: Likewise.
        shape: That of the arrays.
        dtype: Theirs.
    """

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = np.float32


def converted(space: Any) -> Any:
    """gymnax's spaces, and the copies that others keep of them, as jaxpg's. Others stay as is."""
    names = {
        x.__name__ for x in type(space).__mro__ if not re.match(r"gym(nasium)?\.", x.__module__)
    }
    if "Discrete" in names:
        return Discrete(space.n, space.dtype)
    if "Box" in names:
        return Box(space.low, space.high, tuple(space.shape), space.dtype)
    space = space.spaces if names & {"Dict", "Tuple"} else space
    if isinstance(space, dict):
        return {name: converted(part) for name, part in space.items()}
    return tuple(map(converted, space)) if type(space) in (tuple, list) else space


def check_action_space(space: Any) -> None:
    kind = type(space)
    if isinstance(space, tuple):
        if not (space and all(isinstance(part, Discrete) for part in space)):
            raise ValueError(f"unsupported action space {space}: each part must be a Discrete")
    elif not isinstance(space, Discrete | Box):
        raise ValueError(
            f"unsupported action space {kind.__module__}.{kind.__qualname__}: it must be a "
            "Discrete, a tuple of them or a Box, from jaxpg.envs or gymnax.environments.spaces"
        )
    if isinstance(space, Box) and not jnp.issubdtype(space.dtype, jnp.floating):
        raise ValueError("unsupported action space: a Box must hold floats; use Discrete")


def _is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _bounds(box: Box, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """NumPy, or JAX's NumPy if the bounds are traced; and each bound as a finite vector."""
    xp: Any = jnp if _is_traced(box.low, box.high) else np
    low, high = (xp.broadcast_to(xp.asarray(x, float), shape).ravel() for x in (box.low, box.high))
    return xp, low.clip(-1e30, 1e30), high.clip(-1e30, 1e30)


def _hashable(vector: Any) -> Any:
    """As a module's field should be, where it can."""
    return vector if _is_traced(vector) else tuple(vector.tolist())


def center_and_half_width(box: Box) -> tuple[Any, Any]:
    """Per dimension. One that is open on a side gets its point nearest to zero, and one."""
    xp, low, high = _bounds(box, box.shape)
    closed = (low > -_LARGEST_BOUND) & (low < high) & (high < _LARGEST_BOUND)
    center = xp.where(closed, (low + high) / 2, xp.clip(0.0, low, high))
    return _hashable(center), _hashable(xp.where(closed, (high - low) / 2, 1.0))


def _part_at(space: Any, path: tuple[Any, ...]) -> Any:
    """The part of an observation space that describes the leaf at a pytree path, or None."""
    for entry in path:
        name = jax.tree_util.keystr((entry,), simple=True)
        if isinstance(space, Mapping):
            space = {str(key): part for key, part in space.items()}.get(name)
        elif isinstance(space, Sequence) and name.isdigit():
            space = space[int(name)]
        else:
            space = getattr(space, name, None)
    return space


def _categories(space: Any, leaf: Any) -> int:
    """How many labels this array of an observation can hold, or 0 if it holds numbers."""
    is_label = isinstance(space, Discrete) and jnp.issubdtype(leaf.dtype, jnp.integer)
    return int(space.n) if is_label else 0


def _is_bytes(leaf: Any) -> bool:
    return leaf.dtype in (np.uint8, np.int8)


def _holds_pixels(space: Any, leaf: Any) -> bool:
    """Whether this array of an observation holds bytes that span their range."""
    if not hasattr(space, "high") or _is_traced(space.low, space.high):
        return _is_bytes(leaf) and not hasattr(space, "n")
    low, high = float(np.asarray(space.low).min()), float(np.asarray(space.high).max())
    if _is_bytes(leaf):
        return high - low > 127
    # Floats in a space of integers come from a wrapper, which has most likely scaled them.
    is_converted = jnp.issubdtype(leaf.dtype, jnp.floating) and np.dtype(space.dtype).kind in "iu"
    return (low, high) == (0, 255) and not is_converted


def _log_bases(space: Any, leaf: Any) -> Any:
    """Per feature: a base whose logarithm brings a large count or coordinate near one, or else 0.

    None if all are 0. Bounds are often loose, so a symmetric range is not believed, and the base
    is capped so that small values stay apart.
    """
    if not isinstance(space, Box) or _is_bytes(leaf) or _holds_pixels(space, leaf):
        return None
    if not {np.shape(space.low), np.shape(space.high)} <= {(), leaf.shape}:
        return None
    xp, low, high = _bounds(space, leaf.shape)
    is_large = (low >= 0) & (high > _LARGEST_SMALL_NUMBER) & (high < _LARGEST_BOUND)
    bases = xp.where(is_large, xp.minimum(high, 256.0), 0.0)
    return _hashable(bases) if xp is jnp or bases.any() else None


class Encodings(NamedTuple):
    """How the MLP takes in each leaf of an observation, named as its fields are."""

    categories: tuple[int, ...]
    pixels: tuple[bool, ...]
    log_bases: tuple[Any, ...]

    def scaling(self) -> dict[str, Any]:
        """The fields that bring large observations near one, if there are any such."""
        fields: dict[str, Any] = {"pixels": self.pixels} if any(self.pixels) else {}
        has_logs = any(bases is not None for bases in self.log_bases)
        return fields | ({"log_bases": self.log_bases} if has_logs else {})


def encodings(space: Any, observation: PyTree) -> Encodings:
    leaves = [(_part_at(space, path), x) for path, x in jax.tree.leaves_with_path(observation)]
    for index in np.flatnonzero(mask_leaves(observation)):  # which need no space of their own
        part, leaf = leaves[index]
        leaves[index] = part or Box(0, 1, leaf.shape), leaf
    rules: Any = _categories, _holds_pixels, _log_bases
    return Encodings(*(tuple(rule(*leaf) for leaf in leaves) for rule in rules))
