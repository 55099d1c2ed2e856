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
from jaxpg.backends.cpu.code import UnsupportedError
from jaxpg.backends.cpu.kernel import Kernel, Traced, with_axes, without_axes
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.lanes.program import Program


def _chains(program: Program, changing: list[int], outputs: list[int]) -> list[list[int]]:
    """Groups of these outputs, by number, of which none needs what another one carries."""
    groups: list[set[int]] = []
    for carried in changing:
        reached = program.downstream([program.inputs[carried]])
        group = {carried, *(number for number in outputs if program.outputs[number] in reached)}
        groups = [x for x in groups if not x & group] + [group.union(*(x for x in groups if x & group))]

    def is_large(group: set[int]) -> bool:
        needed = program.needed(program.outputs[number] for number in group)
        return any(x.operation.name == "custom_jvp_call" for x in needed)

    large = [sorted(group) for group in groups if is_large(group)][1:]
    return [sorted(set(outputs).difference(*large)), *large]


def _natively(machine: Machine, traced: Traced, state: PyTree, inputs: PyTree, length: int) -> Any:
    program, first = traced.program, jax.tree.leaves(state)
    likes = jax.tree.leaves(traced.result)
    changing = [i for i in range(len(first)) if program.outputs[i] != program.inputs[i]]
    stacked = list(range(len(first), len(likes)))
    results = {i: likes[i] for i in changing} | {i: with_axes(likes[i], length) for i in stacked}
    operands = traced.shared, first, inputs
    kernel = Kernel(machine, 1, operands, results)
    code, chains = kernel.work, _chains(program, changing, changing + stacked)
    shared, starts, series = kernel.in_memory(kernel.operands(), operands)
    pointers = kernel.results(code)

    for number, chain in enumerate(chains):
        with code.when(kernel.shard == number):
            carry = {i: starts[i].copied(varies=False) for i in chain if i in changing}
            for time in code.range(length):
                now = [carry[i].view() if i in carry else x for i, x in enumerate(starts)]
                rows = jax.tree.map(partial(layouts.row, index=time), series)
                later = dict(zip(chain, traced.part_in_code(code, chain, shared, now, rows), strict=True))
                for i in set(chain) & set(stacked):
                    Stored(code, likes[i], False, pointers[i].at(time, likes[i].size)).assign(later[i])
                arrays.overwrite(list(carry.values()), [later[i] for i in carry])
            for i, last in carry.items():
                Stored(code, likes[i], False, pointers[i]).assign(last.view())

    def plain(shared: list[Array], first: list[Array], inputs: PyTree) -> dict[int, Array]:
        whole = jax.tree.unflatten(jax.tree.structure(state), first)
        leaves = jax.tree.leaves(lax.scan(partial(traced.in_jax, shared), whole, inputs, length))
        return {i: leaves[i] for i in results}

    found = dict(enumerate(first)) | kernel.run(plain, len(chains))
    return jax.tree.unflatten(jax.tree.structure(traced.result), [found[i] for i in sorted(found)])


def scan(
    machine: Machine, step: Callable[[Any, Any], Any], state: PyTree, inputs: PyTree, length: int
) -> tuple[PyTree, PyTree]:
    traced = Traced(step, without_axes(state, 0), without_axes(inputs, 1))
    try:
        return _natively(machine, traced, state, inputs, length)
    except UnsupportedError:  # what was traced still serves, with any kernels inside it
        return lax.scan(partial(traced.in_jax, traced.shared), state, inputs, length)
