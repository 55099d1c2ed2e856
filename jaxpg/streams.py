"""Independent random streams, addressed by an environment's index and a stream number.

Threefry is designed to give independent output for any two distinct keys, adjacent ones
included. So after one hash of the caller's key, addition is enough to tell streams apart, where
`fold_in` and `split` would each cost another hash per environment.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

Seed = UInt32[Array, "2"]
Seeds = UInt32[Array, "env 2"]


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


def root(key: Array) -> Seed:
    return jax.random.bits(key, (2,), jnp.uint32)


def seeds(root: Seed, first_env: Any, num_envs: int) -> Seeds:
    index = (first_env + jnp.arange(num_envs)).astype(jnp.uint32)
    return root + index[:, None] * jnp.array([1, 0], jnp.uint32)


def key(seed: Seed, stream: Any) -> Array:
    offset = jnp.asarray(stream).astype(jnp.uint32) * jnp.array([0, 1], jnp.uint32)
    return jax.random.wrap_key_data(seed + offset, impl="threefry2x32")
