"""A native call computes what the separate operations do, for every operation that it admits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from probes import assert_close, every_operation

from jaxpg.backends.xla.one_call import in_one_call
from jaxpg.backends.xla.tuning import CPU

INPUTS = np.random.default_rng(0).normal(0, 3, (300, 4)).astype("f4")


def compiled_natively(function, *args):
    lowered = jax.jit(function).lower(*args)
    return "xla_cpu_small_call" in lowered.as_text(), lowered.compile()(*args)


def the_other_operations(x):
    key = jax.random.split(jax.random.wrap_key_data(lax.bitcast_convert_type(x[:2], jnp.uint32)))[0]
    index = jax.random.randint(key, (2,), 0, 4)
    looped = lax.scan(lambda total, item: (total / 2 + item, total), x[0], jnp.pad(x[::-1], 1))[1]
    return (
        looped,
        x[index],
        jax.random.normal(key),
        jnp.split(jnp.log1p(abs(x) ** 0.3), 2),
        index << 2 >> 1,
    )


@pytest.mark.parametrize(
    "function", [partial(every_operation, searches=False), the_other_operations]
)
def test_admitted_operations_agree(function):
    batch = jax.vmap(function)
    is_native, found = compiled_natively(lambda x: in_one_call(CPU, lambda: batch(x)), INPUTS)
    assert is_native
    assert_close(found, jax.jit(batch)(INPUTS), 1e-5)


@pytest.mark.parametrize(
    ("left", "right", "admitted"),
    [
        ((2048,), (2048,), True),
        ((1, 4096), (4096,), False),
        ((300, 2048), (2048,), True),
        ((1, 700), (700, 900), True),
        ((64, 64), (64, 64), False),
    ],
)
def test_only_products_with_a_vector_are_admitted(left, right, admitted):
    a, b = (np.random.default_rng(0).random(shape, "f4") for shape in (left, right))
    is_native, found = compiled_natively(lambda a, b: in_one_call(CPU, lambda: a @ b), a, b)
    assert is_native == admitted
    assert_close(found, a @ b)


@pytest.mark.parametrize(("rows", "admitted"), [(32, True), (64, False)])
def test_only_small_reductions_are_admitted(rows, admitted):
    def reductions(x):
        return [reduce(x, axis) for reduce in (jnp.sum, jnp.max) for axis in (0, 1, None)]

    values = np.random.default_rng(0).random((rows, 64), "f4")
    is_native, found = compiled_natively(lambda x: in_one_call(CPU, lambda: reductions(x)), values)
    assert is_native == admitted
    assert_close(found, reductions(values))


def test_vmap_can_make_a_product_inadmissible():
    def product(vector):
        return in_one_call(CPU, lambda: INPUTS @ vector)

    is_native, found = compiled_natively(jax.vmap(product), INPUTS)
    assert not is_native
    assert_close(found, INPUTS @ INPUTS.T)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_arguments_that_are_unread_constant_or_repeated_are_harmless(in_a_loop):
    def double(a):
        unread, two, zeros, same = -a, jnp.asarray(1.0) + 1, jnp.zeros(1), a + 0
        return in_one_call(CPU, lambda: jnp.where(True, two * a + zeros + a - same, unread))

    def looped(a):
        return lax.fori_loop(0, 2, lambda _, x: double(x), a / 2)

    is_native, found = compiled_natively(looped if in_a_loop else double, INPUTS)
    assert is_native
    assert_close(found, 2 * INPUTS)
