"""Convolutions of one sample. Their derivatives are convolutions too."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpg.backends.cpu import arrays, layouts, products
from jaxpg.backends.cpu.arrays import Array, Like, Place, Stored, innermost
from jaxpg.backends.cpu.vectors import FLOAT, Vector
from jaxpg.backends.lanes.operations import UnsupportedError

_MOST_PRODUCTS = 1_500_000  # for one sample. A tile of larger pictures outgrows the cache


def convolve(
    x: Array,
    window: Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    **_: Any,
) -> Array:
    code, (x_axes, window_axes, result_axes) = x.code, dimension_numbers
    is_plain = feature_group_count == batch_group_count == 1 and code.lanes > 1
    if not is_plain or {x.dtype, window.dtype, preferred_element_type or FLOAT} != {FLOAT}:
        raise UnsupportedError("a convolution in groups, or not of float32")
    # From here on, the axes of each are its batch or outputs, its channels, and then its sides.
    x, window = (
        layouts.transposed(x.stored(), x_axes),
        layouts.transposed(window.stored(), window_axes),
    )
    margins = [(*ends, spread - 1) for ends, spread in zip(padding, lhs_dilation, strict=True)]
    if np.any(margins):
        zero = arrays.constant(code, np.zeros((), FLOAT))
        x = layouts.RULES["pad"](x, zero, padding_config=[(0, 0, 0)] * 2 + margins).stored()
    spans = (np.array(window.shape[2:]) - 1) * rhs_dilation + 1
    shape = x.shape[0], window.shape[0], *((x.shape[2:] - spans) // window_strides + 1).tolist()
    if math.prod(shape) * math.prod(window.shape[1:]) > _MOST_PRODUCTS:
        raise UnsupportedError(f"a large convolution, of {x.shape[1:]} with {window.shape}")

    def terms() -> Iterator[Place]:
        """With the longest loop innermost."""
        order = np.argsort(window.shape[1:], kind="stable")
        for term in arrays.places(code, tuple(window.shape[1 + axis] for axis in order)):
            yield tuple(term[i] for i in np.argsort(order))

    def factors(place: Place, term: Place) -> Iterator[Vector]:
        (member, output, *corner), (channel, *offsets) = (place[i] for i in result_axes), term
        steps = zip(corner, window_strides, offsets, rhs_dilation, strict=True)
        yield x[member, channel, *(start * stride + i * gap for start, stride, i, gap in steps)]
        yield window[output, channel, *offsets]

    like = Like([shape[axis] for axis in np.argsort(result_axes)], FLOAT)
    with code.inside(innermost(x, window)):
        result = Stored(code, like, x.varies or window.varies)
        products.in_blocks(result, result_axes[1], terms, factors)
    result.is_dense = True
    return result
