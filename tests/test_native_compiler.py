"""What the CPU compiler generates gives what JAX gives."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from probes import assert_close, random_params
from random_programs import random_program

import jaxpg
from jaxpg.backends import reference
from jaxpg.backends.cpu import compiler, elementwise, gradient, machine, samples, serial, steps
from jaxpg.backends.lanes.operations import OPERATIONS, Kind, UnsupportedError

pytestmark = pytest.mark.native
HOST = machine.host()
SPECIAL = np.float32([0, np.inf, np.nan, 0.5, 1, 2.5, 1.2e-38, 3.4028235e38, 87.4, 88.72, 88.73])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def natively(function, batch, on=HOST):
    def run(batch):
        results = samples.mapped(on, function, jax.tree.map(lambda x: x[None], batch), None)
        return jax.tree.map(lambda x: x[0], results)

    return jax.jit(run)(batch)


def assert_equal(found, expected):
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), found, expected)


UNARY = "exp exp2 expm1 log log1p logistic tanh sin cos tan asin acos atan erf_inv sqrt rsqrt cbrt"
FUNCTIONS = {
    **{name: lambda x, _, name=name: getattr(lax, name)(x) for name in UNARY.split()},
    **{name: lambda x, _, name=name: getattr(lax, name)(x) for name in ("round", "sign", "ceil")},
    **{name: getattr(lax, name) for name in ("rem", "pow", "atan2", "max", "min", "div")},
    "relu": lambda x, _: jax.nn.relu(x),
    "angle": lambda x, _: x % (2 * np.pi),
    "to integer": lambda x, _: x.astype(jnp.int32).astype(float) + x.astype(jnp.uint8),
}


@pytest.mark.parametrize("on", [HOST, machine.AVX2], ids=["host", "AVX2"])
def test_elementary_functions_are_within_a_few_last_places_over_all_floats(on):
    every = np.arange(0, 2**32, 9973).astype(np.uint32).view(np.float32)
    near_zeros = np.float32(np.arange(1, 70_000) * np.pi / 2)  # of the sine and the cosine
    x = np.concatenate([every[~(abs(every) < 3e-38)], near_zeros])
    y = np.concatenate([np.random.default_rng(0).permutation(x), np.tile(SPECIAL, len(SPECIAL))])
    x = np.concatenate([x, np.repeat(SPECIAL, len(SPECIAL))])

    def all_of_them(pair):
        return {name: function(*pair) for name, function in FUNCTIONS.items()}

    usual_emitters = {"xla_backend_extra_options": ""}  # the tests' quicker ones are less exact
    expected = jax.jit(all_of_them, compiler_options=usual_emitters)((x, y))
    found = natively(all_of_them, (x, y), on)
    for name in FUNCTIONS:
        ours, theirs = np.asarray(found[name]), np.asarray(expected[name])
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs), name)
        np.testing.assert_array_equal(np.isinf(ours), np.isinf(theirs), name)
        # Floats of one sign are in the order of their bits, and zeros of two signs are far apart.
        apart = abs(ours.view(np.int32).astype(np.int64) - theirs.view(np.int32))
        counts = ~np.isnan(ours) & ~((abs(x) == np.float32(1.2e-38)) & (name == "asin"))
        jax_is_less_exact = name in ("exp", "exp2", "expm1", "atan", "atan2")
        assert apart[counts].max() <= (6 if jax_is_less_exact else 3), name


@pytest.mark.parametrize("seed", range(14))
def test_random_programs_give_what_vmap_gives(seed):
    function, batch = random_program(seed, operations=9, samples=[1, 5, 37, 70][seed % 4])
    found = natively(function, batch, machine.AVX2 if seed % 3 else HOST)
    assert_equal(found, jax.jit(jax.vmap(function))(batch))


@pytest.mark.parametrize("seed", [20, 21, 22])
def test_random_programs_in_a_serial_loop_give_what_scan_gives(seed):
    function, batch = random_program(seed, operations=6, samples=4)

    def step(state, sample):
        total, rolled, unchanged = state
        outputs = function(sample)
        return (total + outputs[-1].sum(), jnp.roll(rolled, 1) + unchanged, unchanged), outputs

    loop = step, (jnp.zeros(()), jnp.arange(30), jnp.int32(2)), batch, 4
    compiled = jax.jit(lambda: serial.scan(HOST, *loop))
    assert "jaxpg" in compiled.lower().as_text()
    assert_equal(compiled(), jax.jit(lambda: lax.scan(*loop))())


def test_a_loops_start_can_look_up_what_is_computed_from_shared_arrays():
    table = jnp.arange(400.0).reshape(20, 20) % 7

    def start(index):
        return table.sum(1)[index] + table.argmax(0)[index]

    loop = steps.Loop(start, lambda carry, *_: (carry, None, False), lambda carry: carry)
    indices = jnp.arange(20)[::-1]
    assert_equal(steps.stepped(HOST, loop, indices, None)[0], jax.vmap(start)(indices))


def test_no_index_reaches_outside_its_array():
    def function(index):
        table, grid = jnp.arange(40.0), jnp.zeros((6, 7)) + index % 3
        return (
            table.at[index].get(mode="promise_in_bounds"),
            lax.dynamic_slice(table, [index.astype(jnp.uint32)], [11]),
            grid.at[index, 2].set(1, mode="promise_in_bounds"),
            grid.at[1, index].add(1, mode="clip"),
            lax.dynamic_update_slice(grid, jnp.ones((2, 3)), [index, index]),
            (index // -1, lax.rem(index, index - index), 1 << index),
        )

    indices = np.int32([-(2**31), -41, -7, -1, 0, 5, 6, 39, 40, 10**6, 2**31 - 1])
    assert_equal(natively(function, indices), jax.jit(jax.vmap(function))(indices))


def test_small_systems_are_solved_as_lapack_solves_them():
    rng = np.random.default_rng(0)
    roots, sides = rng.normal(size=(2, 19, 2, 4, 4)).astype("f4")
    matrices = roots @ roots.mT + np.eye(4, dtype="f4")
    matrices[0, 0, 1, 1], matrices[1, 1], matrices[2, 0, 3, 3] = -1, 0, -1  # these have no factor
    names = "left_side", "lower", "transpose_a", "unit_diagonal"

    def function(sample):
        matrix, a, b = sample
        results = [jnp.linalg.cholesky(matrix), jnp.linalg.cholesky(a[:1, :1, :1] ** 2)]
        for flags in itertools.product([False, True], repeat=4):
            thin = b[:, :, :3] if flags[0] else b[:, :3]
            results += [
                lax.linalg.triangular_solve(a, thin, **dict(zip(names, flags, strict=True)))
            ]
        return *results, jax.scipy.linalg.solve(matrix[0], b[0, 0], assume_a="pos")

    batch = matrices, roots + 5 * np.eye(4, dtype="f4"), sides
    found, expected = natively(function, batch), jax.jit(jax.vmap(function))(batch)
    assert np.isnan(expected[0]).any((2, 3)).sum() == 3
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_empty_arrays_pass_through_each_kind_of_kernel():
    def step(state, x):
        nothing, total = jax.device_put(state)
        _, ones = lax.scan(lambda y, _: (y * x, y.sum() + 1), nothing, length=2)
        total = total + (nothing.T @ nothing).sum() + ones.sum() * x
        return (nothing + jnp.empty((0, 3)), total), (nothing, total)

    first, xs = (jnp.zeros((5, 0, 3)), jnp.arange(5.0)), jnp.arange(20.0).reshape(4, 5)
    loop = steps.Loop(lambda x: x, lambda state, _, x: (*step(state, x), True), lambda x: x)
    assert_equal(steps.stepped(HOST, loop, first, 4, xs), lax.scan(jax.vmap(step), first, xs))
    with pytest.raises(UnsupportedError, match="a batch of"):
        steps.stepped(HOST, loop, jax.tree.map(lambda x: x[:0], first), 4, xs[:, :0])

    one = jax.tree.map(lambda x: x[1], first)
    compiled = jax.jit(lambda: serial.scan(HOST, step, one, xs[0], 5))
    assert "jaxpg" in compiled.lower().as_text()
    assert_equal(compiled(), lax.scan(step, one, xs[0]))

    summed = (lambda state, x: (step(state, x)[0][1], None)), one, xs, None
    assert_equal(gradient.summed_gradient(HOST, *summed), reference.summed_gradient(*summed))


def test_integers_in_a_product_of_floats_are_converted():
    def function(x):
        counts = jnp.arange(-20, 20).reshape(10, 4)
        return x @ counts, x[:4] @ counts.T, (x > 3) @ (counts + x[0])

    batch = np.arange(70, dtype="f4").reshape(7, 10) % 9
    assert_equal(natively(function, batch), jax.vmap(function)(batch))


def network_gradient(backend, inputs, hidden, shape, share):
    """On sparse inputs, with NaN in the padding."""
    rng, network = np.random.default_rng(0), jaxpg.MLP(3, hidden, "tanh")
    params = random_params(network, np.zeros(inputs, "f4"))
    mask = rng.random(shape) < share
    seen = rng.normal(size=(*shape, inputs)) * (rng.random(inputs) < 0.5)
    seen = np.where(mask[..., None], seen, np.nan).astype("f4")

    def objective(params, x):
        return jax.nn.logsumexp(network.apply(params, x)), (x[0], 1)

    return jax.jit(lambda x: backend(objective, params, x, mask if share < 1 else None))(seen)


@pytest.mark.parametrize(
    ("on", "inputs", "hidden", "shape", "share"),
    [
        (HOST, 4, (64, 64), (37, 50), 0.9),
        (HOST, 150, (21, 9), (3, 111), 1),
        (HOST, 9, (35,), (1, 3), 0.7),
        (machine.AVX2, 131, (33, 17), (40, 33), 0.05),
        (machine.AVX2, 1, (12, 12), (1, 1), 1),
    ],
)
def test_summed_gradients_are_autodiffs_at_ragged_sizes(on, inputs, hidden, shape, share):
    def ours(*args):
        return gradient.summed_gradient(on, *args)

    sizes = inputs, hidden, shape, share
    assert_close(
        network_gradient(ours, *sizes), network_gradient(reference.summed_gradient, *sizes)
    )


def test_an_update_compiles_for_neon(monkeypatch):
    objects = set()
    monkeypatch.setattr(machine, "host", lambda: machine.NEON)
    algo = jaxpg.ppo("Pendulum-v1", num_envs=9, hidden=(20, 20), backend="native")
    monkeypatch.setattr(compiler.Module, "start", lambda module: objects.add(module.compile()))
    jax.eval_shape(algo.step, jax.eval_shape(algo.init, jax.random.key(0)))
    assert len(objects) > 4
    assert {int.from_bytes(code[18:20], "little") for code in objects} == {183}  # ELF's AArch64


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.fft.fft, "values of type complex64"),
        (lambda x: lax.top_k(x, 1), "the operation top_k"),
        (lambda x: jnp.linalg.cholesky(x[0] * jnp.eye(9)), "a triangular matrix of 9 rows"),
        (lambda x: x.astype(jnp.bfloat16).astype(float), "values of type bfloat16"),
        (lambda x: x.at[0].apply(jnp.sin), "a scatter that applies a function"),
        (lambda x: jax.debug.print("{}", x), "a side effect"),
        (lambda x: jax.random.bits(jax.random.key(x[0].astype(int), impl="rbg")), "key<rbg>"),
        (lambda x: jnp.tile(x, 10**6).cumsum()[-1], "arrays too large"),
        (lambda x: [x := jnp.sin(x + i) for i in range(900)][-1], "too long"),
    ],
)
def test_what_it_does_not_know_or_cannot_hold_is_refused(function, reason):
    with pytest.raises(UnsupportedError, match=re.escape(reason)):
        natively(function, np.ones((70, 3), "f4"))


def test_its_elementwise_operations_are_those_of_the_table():
    listed = {name for name, entry in OPERATIONS.items() if entry.kind is Kind.ELEMENTWISE}
    assert listed ^ elementwise.FUNCTIONS.keys() == {"erf"}


def test_convolutions_and_their_derivatives():
    rng = np.random.default_rng(0)
    cases = [
        ((1, 2, 7, 6), (3, 2, 3, 2), (2, 1), ((1, 0), (-1, 2)), (1, 2), (2, 1)),
        ((2, 1, 9), (4, 1, 4), (3,), ((0, 0),), (1,), (1,)),
    ]
    inputs = [[rng.normal(size=(5, *shape)).astype("f4") for shape in case[:2]] for case in cases]

    def all_of_them(inputs):
        def of(case, *operands):
            result, back = jax.vjp(lambda *xs: lax.conv_general_dilated(*xs, *case[2:]), *operands)
            return result, back(result)

        return [of(case, *operands) for case, operands in zip(cases, inputs, strict=True)]

    assert_close(natively(all_of_them, inputs), jax.jit(jax.vmap(all_of_them))(inputs))
