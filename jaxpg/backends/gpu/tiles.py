"""How arrays in registers are laid over a block's threads."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

THREADS = 128  # in a block
LARGE_TRAJECTORY = 2**24  # steps. From here on, memory matters more than a few launches

# Where JAX has this function, plain assignment refuses layouts that it cannot optimise.
_store = (
    partial(plgpu.store, optimized=False)
    if hasattr(plgpu, "store")
    else lambda ref, value: ref.__setitem__(..., value)
)


class Layout(NamedTuple):
    rows: int  # environments that a block works on at a time
    split: int = 1  # threads that share a row, and divide its hidden units


class Tile:
    """A (row, hidden unit) array in registers. A row's units are spread over `split` threads."""

    def __init__(self, rows: int, units: int, split: int) -> None:
        self.shape = rows, units
        vector = min(4, units // split)  # units read by one load
        tiles = (THREADS // split, split * vector), (32 // split, split * vector)  # block, warp
        if split == 1:
            self._layout = plgpu.Layout.TILED(plgpu.Tiling(tiles), (-4,), (-2,), -1)
        else:
            self._layout = plgpu.Layout.TILED(
                plgpu.Tiling((*tiles, (vector,))), (-5,), (-3, -2), -1
            )
        self._row_layout, self._unit_layout = self._layout.reduce(1), self._layout.reduce(0)

    @classmethod
    def of_rows(cls, rows: int) -> "Tile":
        """For work that has no units. Threads that are left over repeat the others' rows."""
        split = max(1, THREADS // rows)
        return cls(rows, 4 * split, split)

    def load_rows(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self._row_layout, optimized=False)

    def store_rows(self, ref: Any, value: Any) -> None:
        rows = self.as_rows(value)
        _store(ref, (rows.astype(jnp.int32) if rows.dtype == jnp.bool_ else rows).astype(ref.dtype))

    def any(self, flags: Array) -> Array:
        """One or zero, for the whole block."""
        return self.as_rows(flags).astype(jnp.int32).max()

    def load_units(self, ref: Any) -> Array:
        """One value per unit, repeated in every row."""
        return self._spread(plgpu.load(ref, layout=self._unit_layout, optimized=False), (1,))

    def store_units(self, ref: Any, value: Array) -> None:
        units = jnp.broadcast_to(value, self.shape[1:])
        _store(ref, plgpu.layout_cast(units, self._unit_layout))

    def as_rows(self, value: Any) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(value, self.shape[:1]), self._row_layout)

    def spread_rows(self, value: Array) -> Array:
        return self._spread(value, (0,))

    def zeros(self) -> Array:
        return self._spread(jnp.float32(0), ())

    def layer(self, weights: Sequence[Array], features: Sequence[Array]) -> Array:
        """A dense layer's sums. The last of the `weights` is the bias."""
        total = weights[-1]
        for weight, feature in zip(weights[:-1], features, strict=True):
            total += weight * self.spread_rows(feature)
        return total

    def _spread(self, value: Array, axes: tuple[int, ...]) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(value, self.shape, axes), self._layout)


def padded(array: Array, multiple: int, mode: str = "constant") -> Array:
    """With zeros, or by another of `jnp.pad`'s modes, up to a multiple along the last axis."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)], mode)
