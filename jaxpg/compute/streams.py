"""Independent random streams, addressed by an environment's index and a stream number.

Threefry is designed to give independent output for any two distinct keys, adjacent ones
included. So after one hash of the caller's key, addition is enough to tell streams apart, where
`fold_in` and `split` would each cost another hash per environment.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _threefry_bits(key: UInt32[Array, "2"], width: int, shape: tuple[int, ...]) -> Array:
    if width != 32:
        raise ValueError(f"these streams draw 32 bits at a time, not {width}")
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = words[0], words[1] + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a ^ b


# The bits of JAX's default generator. On a CPU, JAX runs its rounds as a loop of passes over
# memory, where these fuse into one. The keys are only drawn from: `key` seeds and splits them.
_UNUSED: Any = None
UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=_UNUSED,
    split=_UNUSED,
    fold_in=_UNUSED,
    random_bits=jax.jit(_threefry_bits, static_argnums=(1, 2)),
    name="jaxpg_unrolled_threefry",
    tag="ufry",
)


def typed(key: Array) -> Array:
    """One key, typed or legacy, as a typed key."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if key.dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(
        f"key must be one key, like jax.random.key(0), not {key.dtype}{list(key.shape)}; "
        "use jax.vmap for several"
    )


def root(key: Array) -> UInt32[Array, "2"]:
    return jax.random.bits(key, (2,), jnp.uint32)


def seeds(root: UInt32[Array, "2"], first_env: Any, num_envs: int) -> UInt32[Array, "env 2"]:
    index = (first_env + jnp.arange(num_envs)).astype(jnp.uint32)
    return root + index[:, None] * jnp.array([1, 0], jnp.uint32)


def key(seed: UInt32[Array, "2"], stream: Any, impl: Any = "threefry2x32") -> Array:
    offset = jnp.asarray(stream).astype(jnp.uint32) * jnp.array([0, 1], jnp.uint32)
    return jax.random.wrap_key_data(seed + offset, impl=impl)
