"""A kernel as an operation of JAX's: its rule for `vmap`, and its lowering for the card at hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractDevice, AbstractMesh
from jaxtyping import Array

from jaxpg.backends.gpu import requirements


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """Each of the `blocks` runs `body(block, operand_refs, result_refs, *scratch_refs)`."""

    name: str
    body: Callable[..., None]
    blocks: int
    results: Sequence[jax.ShapeDtypeStruct]
    scratch: Sequence[Any] = ()
    # Results that may be written over an operand, by number. The body must read before it writes.
    overwrites: Mapping[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Array) -> list[Array]:
        if _is_interpreted():
            return in_pallas(replace(self, overwrites={}), *operands)
        return launch.bind(*operands, kernel=self)


def in_pallas(kernel: Kernel, *operands: Array) -> list[Array]:
    fresh = [x for i, x in enumerate(kernel.results) if i not in kernel.overwrites]

    def results(inputs: Sequence[Any], outputs: Sequence[Any], finish: Any) -> list[Any]:
        remaining, over = iter(outputs), kernel.overwrites
        places = range(len(kernel.results))
        return [finish(inputs[over[i]]) if i in over else next(remaining) for i in places]

    def body(*refs: Any) -> None:
        inputs, others = refs[: len(operands)], refs[len(operands) :]
        outputs = results(inputs, others, lambda ref: ref)
        kernel.body(lax.axis_index("block"), inputs, outputs, *others[len(fresh) :])

    # No thread reads global memory that another writes, so stores need no barriers around them.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    call = plgpu.kernel(
        body,
        out_type=tuple(fresh),
        scratch_types=kernel.scratch,
        grid=(kernel.blocks,),
        grid_names=("block",),
        kernel_name=kernel.name,
        compiler_params=params,
    )
    reused = kernel.overwrites.values()
    inputs = [jax.new_ref(x) if i in reused else x for i, x in enumerate(operands)]
    return results(inputs, call(*inputs), jax.freeze)


def _is_interpreted() -> bool:
    """Pallas's interpreter, which runs anywhere, shows itself by its callbacks."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return _has_callbacks.trace().jaxpr.effects != frozenset()


@jax.jit
def _has_callbacks() -> Any:
    return plgpu.kernel(lambda ref: None, out_type=jax.ShapeDtypeStruct((1,), jnp.float32))()


def barrier() -> None:
    """Lets a block's threads see what the others have written to shared memory."""
    # `commit_smem` would add a fence that cards before Hopper lack, and the compiler aborts on it.
    if not _is_interpreted():
        plgpu.inline_mgpu()(lambda _: mosaic.warpgroup_barrier())()


launch = Primitive("jaxpg_fused")
launch.multiple_results = True


@launch.def_abstract_eval
def _shapes(*operands: Any, kernel: Kernel) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in kernel.results]


@launch.def_impl
def _at_once(*operands: Any, kernel: Kernel) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(launch.bind, kernel=kernel))(*operands)


def _batched(operands: Sequence[Any], axes: Sequence[Any], kernel: Kernel) -> Any:
    """Members share the grid's first axis, since CUDA allows only 65,535 along the others."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    own = [axis is not None or i in kernel.overwrites.values() for i, axis in enumerate(axes)]

    def body(number: Array, inputs: Any, outputs: Any, *scratch: Any) -> None:
        member, block = (split(number, jnp.int32(kernel.blocks)) for split in (lax.div, lax.rem))
        inputs = [ref.at[member] if flag else ref for ref, flag in zip(inputs, own, strict=True)]
        kernel.body(block, inputs, [ref.at[member] for ref in outputs], *scratch)

    fronted = [
        batching.bdim_at_front(x, axis, size) if flag else x
        for x, axis, flag in zip(operands, axes, own, strict=True)
    ]
    results = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in kernel.results]
    found = replace(kernel, body=body, blocks=size * kernel.blocks, results=results)(*fronted)
    return found, [0] * len(found)


@dataclass(frozen=True)
class _Card(AbstractDevice):
    """Mosaic reads the architecture here. For an absent card, it would assume Hopper."""

    compute_capability: str


def _lowered(context: Any, *operands: Any, kernel: Kernel) -> Any:
    client, card = context.module_context.backend, None
    if client is not None and client.platform == "gpu":  # otherwise it is lowered for elsewhere
        kind = getattr(jax.sharding.get_abstract_mesh().abstract_device, "device_kind", None)
        device = next(x for x in client.devices() if kind in (None, x.device_kind))
        if reason := requirements.of_device(device):
            raise requirements.refusal(reason)
        card = _Card(device.device_kind, None, device.platform, device.compute_capability)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card)):
        plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in context.avals_in]
        lower = mlir.lower_fun(partial(in_pallas, kernel))
        return lower(context.replace(avals_in=plain), *operands)


def refused(context: mlir.LoweringRuleContext, *_: Any, **__: Any) -> Any:
    platform = (context.platforms or context.module_context.platforms)[0]
    raise requirements.refusal(f'{platform} is not an NVIDIA GPU (backend="xla" runs anywhere)')


batching.primitive_batchers[launch] = _batched
mlir.register_lowering(launch, refused)
mlir.register_lowering(launch, _lowered, platform="cuda")
