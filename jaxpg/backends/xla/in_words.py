"""Steps that give all their results as one array, which takes an accelerator one launch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxpg.backends.lanes import lanewise
from jaxpg.backends.lanes.words import as_words, fits_words, from_words
from jaxpg.sizes import even_split

# Each row repeats the work that it shares with others, which is free only while threads are idle.
_MOST_ROWS, _MOST_WORDS = 64, 2**19
_MOST_UNROLLED = 20

Words = Int[Array, "*time scalar env"]


class InWords(NamedTuple):
    """Given the shapes of one environment's position and record."""

    position: PyTree
    record: PyTree

    def pays(self, num_envs: int) -> bool:
        likes = jax.tree.leaves(self)
        rows = sum(x.size for x in likes)
        is_plain = all(fits_words(x) and x.size for x in likes)
        return is_plain and rows <= min(_MOST_ROWS, _MOST_WORDS // num_envs)

    def enter(self, positions: PyTree) -> Words:
        return _joined(positions, self.position)

    def leave(self, words: Words) -> PyTree:
        return _parted(words, self.position)

    def scan(self, step: Callable[..., Any], words: Words, draws: PyTree, steps: int) -> Any:
        def in_words(words: Words, draw: PyTree) -> tuple[Words, Words]:
            # The barrier keeps XLA from splitting a step to merge its parts with the next one's.
            after = lax.optimization_barrier(_joined(step(self.leave(words), draw), self))
            return after[: len(words)], after[len(words) :]

        unroll = even_split(steps, _MOST_UNROLLED)[1]
        words, records = lax.scan(in_words, words, draws, steps, unroll=unroll)
        return words, _parted(records, self.record)


def _joined(tree: PyTree, like: PyTree) -> Words:
    # Integers, since a TPU may join floats by arithmetic, which would lose some patterns of bits.
    return jnp.stack([as_words(x, jnp.int32) for x in lanewise.scalars(tree, like)])


def _parted(words: Words, like: PyTree) -> PyTree:
    dtypes = (x.dtype for x in jax.tree.leaves(like) for _ in range(x.size))
    return lanewise.assembled(map(from_words, jnp.unstack(words, axis=-2), dtypes), like)
