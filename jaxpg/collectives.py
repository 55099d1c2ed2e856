"""Reductions over the devices of a named axis, or over none."""

from typing import Any

from jax import lax
from jaxtyping import Array

AxisName = str | tuple[str, ...] | None


def global_sum(tree: Any, axis_name: AxisName) -> Any:
    return lax.psum(tree, axis_name) if axis_name else tree


def global_max(array: Array, axis_name: AxisName) -> Array:
    return lax.pmax(array, axis_name) if axis_name else array
