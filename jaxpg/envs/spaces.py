"""What an environment's spaces say about its actions and observations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.spaces import Box, Dict, Discrete, Tuple

# Larger bounds, such as the greatest float32, only stand in for infinity.
_LARGEST_BOUND = 1e18
_LARGEST_SMALL_NUMBER = 10  # networks cope with inputs up to this as they are


def check_action_space(space: Any) -> None:
    kind = type(space)
    if not isinstance(space, Discrete | Box):
        raise ValueError(
            f"unsupported action space {kind.__module__}.{kind.__qualname__}: action_space must "
            "return a Discrete or a Box from gymnax.environments.spaces"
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


def part_at(space: Any, path: tuple[Any, ...]) -> Any:
    """The part of an observation space that describes the leaf at a pytree path, or None."""
    for entry in path:
        name = jax.tree_util.keystr((entry,), simple=True)
        if isinstance(space, Dict):
            space = {str(key): part for key, part in space.spaces.items()}.get(name)
        elif isinstance(space, Tuple) and name.isdigit():
            space = space.spaces[int(name)]
        else:
            return None
    return space


def categories(space: Any, leaf: Any) -> int:
    """How many labels this array of an observation can hold, or 0 if it holds numbers."""
    is_label = isinstance(space, Discrete) and jnp.issubdtype(leaf.dtype, jnp.integer)
    return int(space.n) if is_label else 0


def _is_bytes(leaf: Any) -> bool:
    return leaf.dtype in (np.uint8, np.int8)


def holds_pixels(space: Any, leaf: Any) -> bool:
    """Whether this array of an observation holds bytes that span their range."""
    if not hasattr(space, "high") or _is_traced(space.low, space.high):
        return _is_bytes(leaf) and not hasattr(space, "n")
    low, high = float(np.asarray(space.low).min()), float(np.asarray(space.high).max())
    if _is_bytes(leaf):
        return high - low > 127
    # Floats in a space of integers come from a wrapper, which has most likely scaled them.
    is_converted = jnp.issubdtype(leaf.dtype, jnp.floating) and np.dtype(space.dtype).kind in "iu"
    return (low, high) == (0, 255) and not is_converted


def log_bases(space: Any, leaf: Any) -> Any:
    """Per feature: a base whose logarithm brings a large count or coordinate near one, or else 0.

    None if all are 0. Bounds are often loose, so a symmetric range is not believed, and the base
    is capped so that small values stay apart.
    """
    if not isinstance(space, Box) or _is_bytes(leaf) or holds_pixels(space, leaf):
        return None
    if not {np.shape(space.low), np.shape(space.high)} <= {(), leaf.shape}:
        return None
    xp, low, high = _bounds(space, leaf.shape)
    is_large = (low >= 0) & (high > _LARGEST_SMALL_NUMBER) & (high < _LARGEST_BOUND)
    bases = xp.where(is_large, xp.minimum(high, 256.0), 0.0)
    return _hashable(bases) if xp is jnp or bases.any() else None
