"""The faster forms of plain operations give what the plain ones give."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from probes import assert_close, every_operation, small_program

from jaxpg import streams
from jaxpg.backends.xla import rewritings
from jaxpg.backends.xla.tuning import CPU

WORDS = st.integers(0, 2**32 - 1)


def bits(seed, stream):
    return jax.random.bits(streams.key(seed, stream), (7, 3))


@given(seed=st.tuples(WORDS, WORDS), stream=st.integers(0, 10**6))
def test_unrolled_threefry_gives_the_bits_of_jax(seed, stream):
    seed, fused = np.array(seed, np.uint32), rewritings.with_fused_threefry(bits)
    assert "random_bits" not in str(jax.make_jaxpr(fused)(seed, stream))
    np.testing.assert_array_equal(fused(seed, stream), bits(seed, stream))


def test_other_generators_keep_their_own_bits():
    def draw(key):
        return jax.random.uniform(key, (5,))

    key = jax.random.key(1, impl="rbg")
    np.testing.assert_array_equal(rewritings.with_fused_threefry(draw)(key), draw(key))
    with jax.threefry_partitionable(False):
        key = jax.random.key(1)
        np.testing.assert_array_equal(rewritings.with_fused_threefry(draw)(key), draw(key))


def test_every_operation_on_cells_gives_what_it_gives_on_arrays():
    def function(x):
        return every_operation(jnp.stack(list(x)))  # the stack takes it apart

    inputs = np.random.default_rng(0).normal(0, 3, (200, 4)).astype("f4")
    found, expected = (
        jax.jit(jax.vmap(f))(inputs) for f in (rewritings.faster(CPU, function), function)
    )
    assert_close(found, expected, 1e-5)


@given(st.integers(0, 10**6))
def test_random_programs_on_small_arrays_keep_their_values_and_derivatives(seed):
    function = small_program(seed)
    inputs = np.random.default_rng(seed).integers(-2, 3, (50, 6)).astype("f4")  # with many ties

    def results(function):
        return jax.vmap(jax.value_and_grad(function))(inputs)

    found, expected = jax.jit(
        lambda: (results(rewritings.faster(CPU, function)), results(function))
    )()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-4), found, expected)


def test_searches_and_extremes_on_cells_treat_nan_and_infinity_as_jax_does():
    def function(x):
        return x.argmax(), x.max(), x.min(), x[x.argmax() + 7]

    values = np.float32([np.nan, np.inf, -np.inf, 0])
    inputs = np.stack(np.meshgrid(*[values] * 3), -1).reshape(-1, 3)
    faster = jax.jit(jax.vmap(rewritings.faster(CPU, function)))
    assert "reduce" not in faster.lower(inputs).as_text()
    jax.tree.map(np.testing.assert_array_equal, faster(inputs), jax.vmap(function)(inputs))
