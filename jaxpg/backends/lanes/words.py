"""Floats, integers and flags as 32-bit words, so that one array can hold them all."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def fits_words(like: Any) -> bool:
    return like.dtype in (jnp.float32, jnp.int32, jnp.uint32, jnp.bool_)


def as_words(array: Array, kind: Any = jnp.float32) -> Array:
    """The same bits, as floats or another `kind`. A flag is 0 or 1."""
    return lax.bitcast_convert_type(
        array.astype(jnp.int32) if array.dtype == jnp.bool_ else array, kind
    )


def from_words(words: Array, dtype: Any) -> Array:
    if dtype == jnp.bool_:
        return lax.bitcast_convert_type(words, jnp.int32) != 0
    return lax.bitcast_convert_type(words, dtype)
