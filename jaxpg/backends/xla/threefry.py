"""The bits of JAX's default generator, with its rounds unrolled.

On a CPU, JAX runs them as a loop of passes over memory, where these fuse into one.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg.backends.lanes.program import Operation

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = words[0], words[1] + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a ^ b


def random_bits(operation: Operation, key: Array) -> Array | None:
    is_default = jax.config.jax_threefry_partitionable and key.dtype.name == "key<fry>"
    if not (is_default and key.ndim == 0 and operation.params["bit_width"] == 32):
        return None
    return jax.jit(_bits, static_argnums=1)(jax.random.key_data(key), operation.params["shape"])
