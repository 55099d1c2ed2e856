"""What the kernels share: how work is laid over a block's threads, and how a kernel is called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxtyping import Array

from jaxpg.backends import devices
from jaxpg.backends.gpu import requirements

THREADS = 128  # in a block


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
        self.row_layout, self.unit_layout = self._layout.reduce(1), self._layout.reduce(0)

    def load_rows(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.row_layout, optimized=False)

    def load_units(self, ref: Any) -> Array:
        """One value per unit, repeated in every row."""
        return self._spread(plgpu.load(ref, layout=self.unit_layout, optimized=False), (1,))

    def as_rows(self, value: Any) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(value, self.shape[:1]), self.row_layout)

    def spread_rows(self, value: Array) -> Array:
        return self._spread(value, (0,))

    def zeros(self) -> Array:
        return self._spread(jnp.float32(0), ())

    def before_relu(self, weights: Sequence[Array], features: Sequence[Array]) -> Array:
        """The hidden layer's sums. The last of the `weights` is the bias."""
        total = weights[-1]
        for weight, feature in zip(weights[:-1], features, strict=True):
            total += weight * self.spread_rows(feature)
        return total

    def _spread(self, value: Array, axes: tuple[int, ...]) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(value, self.shape, axes), self._layout)


def padded(array: Array, multiple: int) -> Array:
    """With zeros added along the last axis, up to a multiple."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def _check_device(context: mlir.LoweringRuleContext, value: Any) -> list[Any]:
    platforms = context.platforms or context.module_context.platforms
    lowering_for_elsewhere = "cuda" in platforms and jax.default_backend() != "gpu"
    reason = None if "cuda" in platforms else f"the platform is {platforms[0]}, not a Hopper GPU"
    if not lowering_for_elsewhere and (
        reason := requirements.of_device(devices.target()) or reason
    ):
        raise requirements.refusal(reason)
    return [value]


# An identity that checks the device at the first moment that it is known: when lowering.
_on_gpu = core.Primitive("on_gpu")
_on_gpu.def_impl(jax.jit(_on_gpu.bind))
_on_gpu.def_abstract_eval(lambda value: value)
batching.defvectorized(_on_gpu)
mlir.register_lowering(_on_gpu, _check_device)


def launch(
    body: Callable[..., None],
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    grid: dict[str, int],
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Run `body(*operand_refs, result_refs, *scratch_refs)` once per block of the named `grid`."""
    leaves, structure = jax.tree.flatten(list(operands))

    @functools.wraps(body)
    def flat_body(*refs: Any) -> None:
        first_result, first_scratch = len(leaves), len(leaves) + len(results)
        operand_refs = jax.tree.unflatten(structure, refs[:first_result])
        body(*operand_refs, refs[first_result:first_scratch], *refs[first_scratch:])

    # No kernel reads the global memory that it writes, so stores need no barriers around them.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    kernel = plgpu.kernel(
        flat_body,
        out_type=tuple(results),
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=params,
    )
    kernel = jax.jit(kernel)
    # Pallas's interpreter, which runs anywhere, shows itself by its callbacks.
    if not kernel.trace(*leaves).jaxpr.effects:
        leaves[0] = _on_gpu.bind(leaves[0])
    return list(kernel(*leaves))
