"""Convolutions on a CPU: in small tiles, and with the one order of axes that has fast code.

XLA arranges that order only outside loops. Inside one, a gradient would take tens of times longer.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.lanes.program import Operation, Program, Rewriting, rewritten, rule_from, trace
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.sizes import one_of

_NAME = "conv_general_dilated"
_ENTRIES_IN_A_TILE, _FEWEST_PICTURES = 2**20, 32


def _channels_last(operation: Operation, x: Array, window: Array) -> Array:
    (x_axes, window_axes, result_axes), last = operation.params["dimension_numbers"], x.ndim - 1
    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    window = window.transpose(*window_axes[2:], window_axes[1], window_axes[0])
    picture = (0, last, *range(1, last))
    axes = lax.ConvDimensionNumbers(picture, (last, last - 1, *range(last - 1)), picture)
    # The barriers keep XLA from folding the transpositions back in.
    operands = lax.optimization_barrier((x, window))
    params: Any = operation.params | {"dimension_numbers": axes}
    result = lax.conv_general_dilated(*operands, **params)
    order = np.argsort([result_axes[0], *result_axes[2:], result_axes[1]]).tolist()
    return lax.optimization_barrier(result).transpose(order)


def in_fast_order(tuning: Tuning, gradient: Callable[..., Any]) -> Callable[..., Any]:
    """It does not reach the convolutions inside a loop or a branch."""
    if not tuning.on_cpu:
        return gradient
    return rewritten(Rewriting(rule_from({_NAME: _channels_last})), gradient)


def are_in(program: Program) -> bool:
    return any(x.operation.name == _NAME for x in program.instructions)


def with_small_tiles(tuning: Tuning, function: Callable[[PyTree], Any], samples: PyTree) -> Tuning:
    """Beyond the cache, the activations of large pictures cost more to move than to compute."""
    one = one_of(samples, 2)
    tile = max(
        _ENTRIES_IN_A_TILE // max(sum(x.size for x in jax.tree.leaves(one)), 1), _FEWEST_PICTURES
    )
    if tuning.on_cpu and tile < tuning.tile and are_in(trace(function, one)):
        return tuning._replace(tile=tile)
    return tuning
