"""Independent random streams, addressed by an environment's index and a stream number.

Threefry and Philox are designed to give independent output for any two distinct keys, adjacent
ones included. So after one hash of the caller's key, addition is enough to tell streams apart,
where `fold_in` and `split` would each cost another hash per environment.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32


def root(key: Array) -> UInt32[Array, "2"]:
    return jax.random.bits(key, (2,), jnp.uint32)


def seeds(root: UInt32[Array, "2"], first_env: Any, num_envs: int) -> UInt32[Array, "env 2"]:
    index = (first_env + jnp.arange(num_envs)).astype(jnp.uint32)
    return root + index[:, None] * jnp.array([1, 0], jnp.uint32)


def key(seed: UInt32[Array, "2"], stream: Any, impl: str = "threefry2x32") -> Array:
    offset = jnp.asarray(stream).astype(jnp.uint32) * jnp.array([0, 1], jnp.uint32)
    return jax.random.wrap_key_data(seed + offset, impl=impl)
