"""A dense network inside a kernel: activations in registers, and weights in shared memory."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxpg.backends.gpu import elementwise
from jaxpg.backends.gpu.tiles import THREADS, Layout, Tile, padded
from jaxpg.backends.lanes.dense import Network, Weights
from jaxpg.backends.lanes.operations import UnsupportedError

_MOST_UNITS = {1: 1024, 2: 64}  # by the number of hidden layers. Of two, one stays in registers
_UNITS_AT_ONCE = 32  # in one pass of a loop over a thread's share of a layer


class OnChip:
    """A network's weights as one flat array, and the kernel code that reads them from there."""

    def __init__(self, network: Network, weights: Weights, layout: Layout) -> None:
        self._network, (rows, split) = network, layout
        self._inputs, *self._hidden, self._outputs = len(weights[0]) - 1, *_widths(weights)
        if self._hidden and max(self._hidden) > (most := _MOST_UNITS[len(self._hidden)]):
            widths = " and ".join(map(str, self._hidden))
            raise UnsupportedError(
                f"a network with {widths} hidden units, where {most} is the most"
            )
        # The first layer is taken a chunk of units at a time, or whole if another needs it.
        first, vector = weights[0].shape[1], 4 * split
        if len(self._hidden) == 1:
            chunk = vector if split == 1 else vector * min(4, pl.cdiv(first, vector))
        else:
            chunk = vector * pl.cdiv(first, vector)
        self._tile, self._chunks = Tile(rows, chunk, split), pl.cdiv(first, chunk)
        self._row_length = chunk * self._chunks
        self._unroll = math.gcd(self._chunks, max(1, _UNITS_AT_ONCE * split // chunk))

    def flat(self, weights: Weights) -> Array:
        """Rows over the first layer's units, and then the scalars of a second hidden layer."""
        first, *others = weights
        # Padding repeats a unit, whose activation is then finite, and gives it no weight.
        rows = [padded(first, self._row_length, "edge")]
        rows += [padded(x[:-1].T, self._row_length) for x in others[:1]]
        scalars = [others[0][-1], others[1][:-1].T] if len(others) == 2 else []
        return padded(jnp.concatenate([x.ravel() for x in rows + scalars]), THREADS)

    def reader(self, ref: Any, start: int) -> Callable[[list[Array]], list[Array]]:
        """From features to outputs, given that `ref` holds `flat` from `start` on."""
        tile, chunk, second = self._tile, self._tile.shape[1], self._inputs + 1

        def place(row: Any, column: Any = 0) -> Any:
            return start + row * self._row_length + column

        def load(row: Any, number: Any = 0) -> Array:
            return tile.load_units(ref.at[pl.ds(place(row, number * chunk), chunk)])

        def activate(layer: int, values: Array) -> Array:
            return self._network.activate(layer, elementwise.apply, values)

        def linear(features: list[Array]) -> list[Array]:
            columns = (
                [ref[place(i, j)] for i in range(self._inputs)] for j in range(self._outputs)
            )
            return [reduce(jnp.add, map(jnp.multiply, features, column)) for column in columns]

        def load_chunk(number: Any) -> list[Array]:
            return [load(row, number) for row in range(second + self._outputs)]

        def one_layer(features: list[Array]) -> list[Array]:
            def add_chunk(number: Any, totals: list[Array]) -> list[Array]:
                weights = resident or load_chunk(number)
                hidden = activate(0, tile.layer(weights[:second], features))
                return [t + hidden * w for t, w in zip(totals, weights[second:], strict=True)]

            zeros = [tile.zeros()] * self._outputs
            totals = lax.fori_loop(0, self._chunks, add_chunk, zeros, unroll=self._unroll)
            return [total.sum(1) for total in totals]

        def two_layers(features: list[Array]) -> list[Array]:
            hidden = activate(0, tile.layer([load(row) for row in range(second)], features))
            units = self._hidden[1]

            def add_unit(unit: Array, totals: list[Array]) -> list[Array]:
                bias, *onward = (
                    ref[place(second + units, i * units + unit)] for i in range(self._outputs + 1)
                )
                value = activate(1, (hidden * load(second + unit)).sum(1) + bias)
                return [t + value * w for t, w in zip(totals, onward, strict=True)]

            zeros = [tile.as_rows(jnp.float32(0))] * self._outputs
            return lax.fori_loop(0, units, add_unit, zeros, unroll=math.gcd(units, 2))

        # Few enough weights stay in registers from step to step.
        are_few = len(self._hidden) == self._chunks == 1 and second + self._outputs <= 7
        resident = load_chunk(0) if are_few else None
        outputs = (linear, one_layer, two_layers)[len(self._hidden)]
        return lambda features: outputs([tile.as_rows(x) for x in features])


def _widths(weights: Weights) -> list[int]:
    return [layer.shape[1] for layer in weights]
