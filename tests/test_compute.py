"""The faster forms of plain operations give what the plain ones give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpg.compute import simd, streams

WORDS = st.integers(0, 2**32 - 1)


@jax.jit
@jax.vmap
def sine_and_cosine(angle):
    with jax.default_device("cpu"):
        return simd.in_vector_form(lambda x: jnp.array([jnp.sin(x), jnp.cos(x)]), angle)


@pytest.mark.parametrize("largest", [1e-3, 1, 7, 1e3, 1e5, 1e6, 1e9, 1e15, 1e22, 1e30, 3e38])
def test_vector_sines_agree_with_float64(largest):
    angles = np.random.default_rng(0).uniform(-largest, largest, 50_000).astype("f4")
    wanted = np.stack([np.sin(angles, dtype="f8"), np.cos(angles, dtype="f8")], 1)
    found = np.asarray(sine_and_cosine(angles))
    assert (abs(found - wanted) <= 2e-7).all()
    assert abs(found).max() <= 1


def test_vector_sines_replace_the_library_call_and_keep_its_special_values():
    angles = np.float32([0, 1e-20, np.inf, np.nan])
    assert "stablehlo.sine" not in sine_and_cosine.lower(angles).as_text()
    wanted = np.float32([[0, 1], [1e-20, 1], [np.nan, np.nan], [np.nan, np.nan]])
    np.testing.assert_array_equal(sine_and_cosine(angles), wanted)


@given(seed=st.tuples(WORDS, WORDS), stream=st.integers(0, 10**6))
def test_unrolled_threefry_gives_the_bits_of_jax(seed, stream):
    seed = np.array(seed, np.uint32)
    ours, theirs = streams.key(seed, stream, streams.UNROLLED), streams.key(seed, stream)
    np.testing.assert_array_equal(jax.random.bits(ours, (7, 3)), jax.random.bits(theirs, (7, 3)))
