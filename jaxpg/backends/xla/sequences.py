"""Sequences with memory, a tile of environments at a time, and with little inside the loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.interface import Mask, SequenceObjective, Step
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.program import Operation
from jaxpg.backends.xla import batching, convolutions, rewritings
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.sizes import even_split, one_of

_BLOCK_STEPS = 20  # between looks at whether all episodes have ended


def _scan(tuning: Tuning, step: Step, memory: PyTree, samples: PyTree) -> tuple[PyTree, PyTree]:
    """In one tile, only what leads from a memory to the next is done step by step."""
    step, (steps, envs) = rewritings.faster(tuning, step), jax.tree.leaves(samples)[0].shape[:2]
    traced = program.trace(step, one_of(memory, 1), one_of(samples, 2))
    if traced.has_effects or envs > tuning.sequences_at_once(steps):
        return lax.scan(jax.vmap(step), memory, samples)
    count, structure = len(jax.tree.leaves(memory)), jax.tree.structure(memory)
    before, sample = traced.inputs[:count], traced.inputs[count:]
    after, outputs = traced.outputs[:count], traced.outputs[count:]
    remembered = traced.downstream(before)
    loop = [x for x in traced.needed(after) if remembered.intersection(x.outputs)]
    in_loop = set(before).union(*(x.outputs for x in loop))
    # What the loop takes from the work in front of it, and gives to the work behind it.
    taken_in = set(after).union(*(x.inputs for x in loop)) & (
        traced.downstream(sample) - remembered
    )
    given_out = set(outputs).union(*(x.inputs for x in traced.needed(outputs, in_loop))) & in_loop

    def run(wanted: Any, given: dict[int, Array]) -> dict[int, Array]:
        return dict(zip(wanted, traced.run(list(wanted), given, Operation.bind), strict=True))

    def one_step(memory: list[Array], early: dict[int, Array]) -> Any:
        found = run([*after, *given_out], dict(zip(before, memory, strict=True)) | early)
        return [found[slot] for slot in after], {slot: found[slot] for slot in given_out}

    columns = dict(zip(sample, jax.tree.leaves(samples), strict=True))
    early = jax.vmap(jax.vmap(partial(run, taken_in)))(columns)
    last, late = lax.scan(jax.vmap(one_step), jax.tree.leaves(memory), early, steps)
    found = jax.vmap(jax.vmap(partial(run, outputs)))(columns | early | late)
    results = jax.tree.unflatten(jax.tree.structure(traced.result[1]), map(found.get, outputs))
    return jax.tree.unflatten(structure, last), results


def map_sequences(
    tuning: Tuning, step: Step, memory: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    if mask is None:
        return _scan(tuning, step, memory, samples)
    play = partial(_scan, tuning, reference.skipping_padding(step, samples, mask))
    if convolutions.are_in(program.trace(step, one_of(memory, 1), one_of(samples, 2))):
        return play(memory, (samples, mask))  # so that they stay where `in_fast_order` reaches
    count, size = even_split(steps := len(mask), _BLOCK_STEPS)

    def in_blocks(x: Array) -> Array:
        padding = [(0, count * size - steps)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    def skip(memory: PyTree, block: PyTree) -> tuple[PyTree, PyTree]:
        return memory, jax.tree.map(jnp.zeros_like, jax.eval_shape(play, memory, block)[1])

    @jax.checkpoint  # or the backward pass would keep zeros for every block that was skipped
    def play_if_live(memory: PyTree, block: PyTree) -> tuple[PyTree, PyTree]:
        return lax.cond(batching.in_any_member(block[1].any()), play, skip, memory, block)

    memory, outputs = lax.scan(play_if_live, memory, jax.tree.map(in_blocks, (samples, mask)))
    return memory, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:steps], outputs)


def sequence_gradient(
    tuning: Tuning,
    objective: SequenceObjective,
    params: PyTree,
    memory: PyTree,
    samples: PyTree,
    mask: Mask | None,
) -> tuple[PyTree, PyTree]:
    steps, envs = jax.tree.leaves(samples)[0].shape[:2]
    count, width = even_split(envs, tuning.sequences_at_once(steps))

    def of_tile(number: Any) -> tuple[PyTree, PyTree]:
        # The last tile may overlap the one before, and then leaves the repeated sequences out.
        first = jnp.minimum(number * width, envs - width)
        is_new = first + jnp.arange(width) >= number * width

        def cut(axis: int, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width, axis), tree)

        def sums(params: PyTree) -> PyTree:
            tile = cut(0, memory), *cut(1, (samples, mask))
            _, results = map_sequences(tuning, partial(objective, params), *tile)
            return jax.tree.map(lambda x: jnp.where(is_new, x, 0).sum(), results)

        gradient = convolutions.in_fast_order(tuning, jax.grad(sums, has_aux=True))
        return reference.zero_if_empty(gradient(params), cut(1, mask))

    def add_tile(total: PyTree, number: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, of_tile(number)), None

    def of_all() -> tuple[PyTree, PyTree]:
        if count == 1:
            return of_tile(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, 0))
        return lax.scan(add_tile, zeros, jnp.arange(count))[0]

    return batching.in_groups(of_all, tuning.sequences_at_once(steps) // width)
