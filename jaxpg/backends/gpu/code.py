"""Runs a program of scalars inside a kernel, with what all lanes share in shared memory."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxpg.backends.gpu import elementwise
from jaxpg.backends.gpu.launch import barrier
from jaxpg.backends.gpu.networks import OnChip
from jaxpg.backends.gpu.tiles import THREADS, Layout, padded
from jaxpg.backends.lanes.dense import Network
from jaxpg.backends.lanes.lanewise import Lanewise
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Slot
from jaxpg.backends.lanes.words import as_words, from_words

_MOST_WORDS = 24_000  # some cards give a block only 99 KB

Run = Callable[[list[Slot], Mapping[Slot, Any]], list[Any]]


class Code:
    """It holds no tracer, since a kernel's body is traced only when it is lowered."""

    def __init__(self, lanes: Lanewise, networks: dict[Network, OnChip], sizes: list[int]) -> None:
        *starts, end = accumulate(sizes, initial=0)
        self._program, self._dtypes = lanes.program, lanes.dtypes
        self._networks = list(zip(networks, networks.values(), starts, strict=True))
        self._shared = {slot: place for place, slot in enumerate(lanes.shared, end)}

    def start(self, words_ref: Any, on_chip: Any) -> Run:
        """Copy the words to shared memory. What it returns computes some slots from others."""
        on_chip[...] = words_ref[...]
        barrier()
        shared = {k: from_words(on_chip[at], self._dtypes[k]) for k, at in self._shared.items()}
        readers = {key: network.reader(on_chip, start) for key, network, start in self._networks}

        def rule(operation: Any, operands: Sequence[Any]) -> Sequence[Any]:
            if isinstance(operation, Network):
                return readers[operation](list(operands))
            return [elementwise.apply(operation, *operands)]

        return lambda wanted, given: self._program.run(wanted, shared | dict(given), rule)


def prepare(lanes: Lanewise, layout: Layout) -> tuple[Code, Array, Any]:
    """The code, the words that its kernel must be given, and the shared memory for them."""
    networks = {key: OnChip(key, weights, layout) for key, weights in lanes.weights.items()}
    parts = [networks[key].flat(weights) for key, weights in lanes.weights.items()]
    scalars = [as_words(value)[None] for value in lanes.shared.values()]
    words = padded(jnp.concatenate([*parts, *scalars] or [jnp.zeros(1)]), THREADS)
    if len(words) > _MOST_WORDS:
        raise UnsupportedError("more weights than fit in shared memory")
    code = Code(lanes, networks, list(map(len, parts)))
    return code, lax.stop_gradient(words), plgpu.SMEM(words.shape, words.dtype)
