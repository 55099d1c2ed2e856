"""Runs the code that Mosaic lowers a kernel to, on a CPU, with NumPy arrays for a block's threads.

Pallas's interpreter runs a kernel as it is written. This runs it as the card's compiler gets it,
with its layouts, shuffles, addresses and barriers, and raises on what a card would get wrong.
"""

from functools import partial

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import lowering
from jax.interpreters import mlir

from emulator.memory import FaultError, Memory
from emulator.threads import Grid, decoded
from jaxpg.backends.gpu import launch

__all__ = ["FaultError", "emulating", "launched"]

launched = []  # the names of the kernels that have run


def _program(kernel, operands):
    programs, lower = [], lowering.lower_jaxpr_to_module

    def keep(*args, **keywords):
        result = lower(*args, **keywords)
        programs.append(decoded(result.module))
        return result

    lowering.lower_jaxpr_to_module = keep
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            function = jax.jit(partial(launch.in_pallas, kernel), keep_unused=True)
            function.trace(*operands).lower(lowering_platforms=("cuda",))
    finally:
        lowering.lower_jaxpr_to_module = lower
    return programs[0]


def _emulated(*operands, kernel):
    with jax.core.eval_context():
        program = _program(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands])

    def run(*arrays):
        launched.append(kernel.name)
        inputs, over = [Memory.holding(np.asarray(x)) for x in arrays], kernel.overwrites
        results = [
            inputs[over[i]] if i in over else Memory(x.size * x.dtype.itemsize)
            for i, x in enumerate(kernel.results)
        ]
        fresh = [x for i, x in enumerate(results) if i not in over]
        Grid(program, [*inputs, *fresh, *(inputs[i] for i in sorted(over.values()))]).run()
        return [x.result(like) for x, like in zip(results, kernel.results, strict=True)]

    return jax.pure_callback(run, list(kernel.results), *operands)


def emulating(is_on):
    """Whether kernels that are lowered for a CPU from now on are emulated, or refused."""
    rule = mlir.lower_fun(_emulated) if is_on else launch.refused
    mlir.register_lowering(launch.launch, rule, platform="cpu")
