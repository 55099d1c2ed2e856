"""Keeps many small arrays in one, which an accelerator then computes in a single launch."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.lanes import program

_MOST_ENTRIES = 2**16  # of one array. A larger one is worth a launch of its own

Packed = tuple[dict[str, Array], list[Array]]


def pack(tree: PyTree) -> Packed:
    """The small leaves as one vector for each dtype, and the others."""
    leaves, groups = jax.tree.leaves(tree), defaultdict(list)
    for leaf in filter(_is_small, leaves):
        groups[leaf.dtype.name].append(leaf.ravel())
    vectors = {name: jnp.concatenate(parts) for name, parts in groups.items()}
    return vectors, [leaf for leaf in leaves if not _is_small(leaf)]


def unpack(packed: Packed, like: PyTree) -> PyTree:
    vectors, others, ends = packed[0], iter(packed[1]), Counter[str]()

    def leaf(one: Any) -> Array:
        if not _is_small(one):
            return next(others)
        ends[name := one.dtype.name] += one.size
        return vectors[name][ends[name] - one.size : ends[name]].reshape(one.shape)

    return jax.tree.map(leaf, like)


def _is_small(like: Any) -> bool:
    is_plain = jnp.issubdtype(like.dtype, jnp.number) and not like.weak_type
    return is_plain and like.size <= _MOST_ENTRIES


def scan(step: Callable[[Any, Any], Any], state: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    """What changes is carried packed, and with it the outputs so far, if they are few."""
    step = jax.jit(step, inline=True)  # so that it is traced once
    one_input = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], inputs))
    traced, (first, structure) = program.trace(step, state, one_input), jax.tree.flatten(state)
    later, output = jax.tree.leaves(traced.result[0]), traced.result[1]
    types = [[(x.shape, x.dtype, x.weak_type) for x in xs] for xs in (traced.input_shapes, later)]
    history = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), output)
    if types[0][: len(first)] != types[1] or not all(map(_is_small, jax.tree.leaves(history))):
        return reference.scan(step, state, inputs, length)
    changing = [i for i in range(len(first)) if traced.outputs[i] != traced.inputs[i]]
    start = [jnp.asarray(first[i]) for i in changing], history

    def unpacked(packed: Packed) -> tuple[PyTree, PyTree]:
        changed, history = unpack(packed, start)
        leaves = dict(enumerate(first)) | dict(zip(changing, changed, strict=True))
        return jax.tree.unflatten(structure, leaves.values()), history

    def packed_step(packed: Packed, x: PyTree) -> tuple[Packed, None]:
        state, history = unpacked(packed)
        state, output = step(state, x)
        history = jax.tree.map(lambda xs, x: jnp.concatenate([xs[1:], x[None]]), history, output)
        changed = [jax.tree.leaves(state)[i] for i in changing]
        return lax.optimization_barrier(pack((changed, history))), None

    # With two steps to a pass, they take turns at two buffers, and neither is copied.
    return unpacked(lax.scan(packed_step, pack(start), inputs, length, unroll=2)[0])
