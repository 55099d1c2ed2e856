"""A kernel for a whole loop of small steps, such as an optimiser's, which may call other kernels.

XLA dispatches each operation by itself, and hands even those of a microsecond to other threads.
Here there are no lanes: LLVM vectorises the loops over each array. Parts of the state that never
meet, such as a policy and its critic, are chains that run side by side.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.cpu import arrays, layouts
from jaxpg.backends.cpu.arrays import Stored
from jaxpg.backends.cpu.kernel import Kernel
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.traced import Traced, check_carry, trace, with_axes, without_axes
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Program


def _chains(program: Program, changing: list[int], outputs: list[int]) -> list[list[int]]:
    """Groups of these outputs, by number, of which none needs what another one carries."""
    groups: list[set[int]] = []
    for carried in changing:
        reached = program.downstream([program.inputs[carried]])
        group = {carried, *(number for number in outputs if program.outputs[number] in reached)}
        touching = [other for other in groups if other & group]
        groups = [other for other in groups if other not in touching] + [group.union(*touching)]
    return [sorted(set(outputs).difference(*groups[1:])), *map(sorted, groups[1:])]


def _natively(machine: Machine, traced: Traced, operands: tuple[Any, ...], length: int) -> Any:
    """The operands are what `traced` shares, the leaves of the first state, and the inputs."""
    program, first, likes = traced.program, operands[1], jax.tree.leaves(traced.result)
    changing = [i for i in range(len(first)) if program.outputs[i] != program.inputs[i]]
    stacked = list(range(len(first), len(likes)))
    results = {i: likes[i] for i in changing} | {i: with_axes(likes[i], length) for i in stacked}
    kernel = Kernel(machine, 1, operands, results)
    code, chains = kernel.work, _chains(program, changing, changing + stacked)
    shared, starts, series = kernel.in_memory(kernel.operands(), operands)
    pointers = kernel.results(code)

    def write(number: int, value: arrays.Array, time: Any = 0) -> None:
        Stored(code, value, False, pointers[number].at(time, value.size)).assign(value)

    for shard, chain in enumerate(chains):
        with code.when(kernel.shard == shard):
            carry = {i: starts[i].copied(varies=False) for i in chain if i in changing}
            for time in code.range(length):
                now = [carry[i].view() if i in carry else x for i, x in enumerate(starts)]
                rows = jax.tree.map(partial(layouts.row, index=time), series)
                later = traced.part(chain).in_code(code, shared, now, rows)
                for number, value in list(zip(chain, later, strict=True))[len(carry) :]:
                    write(number, value, time)
                arrays.overwrite(list(carry.values()), later[: len(carry)])
            for number, last in carry.items():
                write(number, last.view())

    def plain(shared: list[Array], first: list[Array], inputs: PyTree) -> dict[int, Array]:
        state = jax.tree.unflatten(jax.tree.structure(traced.result[0]), first)
        leaves = jax.tree.leaves(lax.scan(partial(traced.in_jax, shared), state, inputs, length))
        return {i: leaves[i] for i in results}

    found = dict(enumerate(first)) | kernel.run(plain, len(chains))
    return jax.tree.unflatten(jax.tree.structure(traced.result), [found[i] for i in sorted(found)])


def scan(
    machine: Machine, step: Callable[[Any, Any], Any], state: PyTree, inputs: PyTree, length: int
) -> tuple[PyTree, PyTree]:
    traced, shared = trace(step, like := without_axes(state), without_axes(inputs, length))
    check_carry(like, traced.result[0])
    try:
        return _natively(machine, traced, (shared, jax.tree.leaves(state), inputs), length)
    except UnsupportedError:  # what was traced still serves, with any kernels inside it
        return lax.scan(partial(traced.in_jax, shared), state, inputs, length)
