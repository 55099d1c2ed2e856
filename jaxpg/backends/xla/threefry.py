"""The bits of JAX's default generator, with its rounds unrolled.

On a CPU, JAX runs them as a loop of passes over memory, where these fuse into one.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.backends.lanes import threefry
from jaxpg.backends.lanes.program import Operation


def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    a, b = threefry.hashed(key, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))
    return a ^ b


def random_bits(operation: Operation, key: Array) -> Array | None:
    is_default = jax.config.jax_threefry_partitionable and key.dtype.name == "key<fry>"
    if not (is_default and key.ndim == 0 and operation.params["bit_width"] == 32):
        return None
    return jax.jit(_bits, static_argnums=1)(jax.random.key_data(key), operation.params["shape"])
