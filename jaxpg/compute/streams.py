"""Independent random streams, addressed by an environment's index and a stream number.

Threefry and Philox are designed to give independent output for any two distinct keys, adjacent
ones included. So after one hash of the caller's key, addition is enough to tell streams apart,
where `fold_in` and `split` would each cost another hash per environment.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, UInt32


def _wide_product(constant: int, x: Array) -> tuple[Array, Array]:
    """The high and low words of `constant * x`, from 16-bit halves."""
    high, low = map(np.uint32, divmod(constant, 2**16))
    first = high * (x & 0xFFFF) + (low * (x & 0xFFFF) >> 16)
    second = low * (x >> 16) + (first & 0xFFFF)
    return high * (x >> 16) + (first >> 16) + (second >> 16), np.uint32(constant) * x


def _philox_bits(key: UInt32[Array, "2"], width: int, shape: tuple[int, ...]) -> Array:
    if width != 32:
        raise ValueError(f"Philox streams draw 32 bits at a time, not {width}")
    (k0, k1), b = key, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    a = c = d = jnp.zeros_like(b)
    for _ in range(10):
        first, second = _wide_product(0xD2511F53, a), _wide_product(0xCD9E8D57, c)
        a, b, c, d = second[0] ^ b ^ k0, second[1], first[0] ^ d ^ k1, first[1]
        k0, k1 = k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)
    return a ^ b ^ c ^ d


# The bits of JAX's "philox4x32", without `lax.mulhi`, which XLA cannot compile for several
# devices. These keys are only drawn from: `key` below is what seeds and splits them.
_UNUSED: Any = None
PHILOX = define_prng_impl(
    key_shape=(2,),
    seed=_UNUSED,
    split=_UNUSED,
    fold_in=_UNUSED,
    random_bits=jax.jit(_philox_bits, static_argnums=(1, 2)),
    name="jaxpg_philox",
    tag="phx",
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
