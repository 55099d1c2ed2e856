"""Seeded random functions of one sample. Their numbers are small and whole, so all are exact."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [(), (1,), (3,), (8,), (9,), (20,), (2, 3), (5, 4), (1, 17), (3, 2, 4), (150,)]
DTYPES = [np.float32, np.float32, np.int32, np.uint32, np.uint8, np.int16, np.bool_]


def numbers(rng, shape, dtype):
    return np.asarray(rng.integers(-4, 9, shape) * (rng.random(shape) < 0.7)).astype(dtype)


class Draws:
    """The choices that one operation makes, and the arrays that it may take."""

    def __init__(self, rng, pool):
        self.rng, self.pool = rng, pool

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def below(self, limit):
        return int(self.rng.integers(limit))

    def array(self, shape=None, dtype=None):
        x = self.one_of(self.pool[-4:] if self.below(2) else self.pool)
        if shape is not None and x.shape != tuple(shape):
            x = jnp.resize(x, tuple(shape))
        if dtype is not None and x.dtype != dtype:
            x = (x if dtype == np.float32 else x.astype(jnp.int32)).astype(dtype)
        return x

    def number(self, shape=None):
        return self.array(shape, self.one_of([np.float32, np.int32]))

    def with_axis(self):
        x = jnp.atleast_1d(self.number())
        return x, self.below(x.ndim)

    def like(self, x):
        return self.array(x.shape, x.dtype)

    def index(self, shape=()):
        """Often out of bounds, and now and then by a long way."""
        return self.array(shape, np.int32) * self.one_of([1, 1, 1, -3, 2**27])


def arithmetic(d):
    x = d.number()
    f = d.one_of([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum])
    return f(x, d.array(d.one_of([(), x.shape, x.shape[-1:]]), x.dtype))


def unary(d):
    functions = jnp.abs, jnp.negative, jnp.sign, jnp.square, jax.nn.relu, lambda x: x**3
    halves = [lambda x, f=f: f(x / 2) for f in (jnp.floor, jnp.ceil, jnp.round, lax.round)]
    return d.one_of([*functions, *halves, lambda x: jnp.clip(x, -1, 3)])(d.number())


def integers(d):
    x = d.array(dtype=d.one_of([np.int32, np.uint32, np.uint8, np.int16]))
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    functions = lax.div, lax.rem, lax.bitwise_xor, lax.bitwise_and, lax.max, lax.lt, jnp.mod
    return d.one_of([*shifts, *functions])(x, d.like(x))


def choice(d):
    x = d.array()
    test = d.one_of([jnp.less, jnp.equal, jnp.greater_equal, jnp.logical_xor])(x, d.like(x))
    return jnp.where(test, x, d.like(x)) if d.below(2) else ~test


def layout(d):
    x, axis = d.with_axis()
    pads = [(d.below(3), d.below(3), d.below(2)) for _ in x.shape]
    return d.one_of([
        lambda: x.T,
        lambda: x.T.reshape(d.one_of([(-1,), (1, -1), x.shape])),
        lambda: jnp.flip(x, axis),
        lambda: jnp.roll(x, 2, axis),
        lambda: lax.slice_in_dim(x, d.below(x.shape[axis]), None, 1 + d.below(2), axis),
        lambda: jnp.concatenate([x, d.like(x), x], axis),
        lambda: jnp.stack([d.like(x), x], axis),
        lambda: lax.pad(x, d.array((), x.dtype), pads),
        lambda: jnp.broadcast_to(x, (2, *x.shape)),
        lambda: jnp.tile(x, 2),
        lambda: d.one_of(jnp.unstack(x[:5])),
        lambda: x + jnp.arange(x.shape[-1]),
    ])()  # fmt: skip


def reduction(d):
    x, axis = d.with_axis()
    functions = jnp.sum, jnp.max, jnp.min, jnp.any, jnp.all, jnp.argmax, jnp.argmin, jnp.cumsum
    return d.one_of(functions)(x, axis=d.one_of([axis, None]))


def sequence(d):
    x, axis = d.with_axis()
    x = x[tuple(slice(12) for _ in x.shape)]
    return d.one_of([
        lambda: jnp.sort(x, axis),
        lambda: jnp.argsort(x, axis),
        lambda: lax.cummax(x, axis, reverse=True),
        lambda: jnp.searchsorted(jnp.sort(x.ravel()[:12]), d.array((), x.dtype)),
    ])()  # fmt: skip


def product(d):
    n, m = (d.one_of([1, 2, 8, 9, 16, 19, 35, 140]) for _ in range(2))
    forms = [
        ("i,ij->j", (n,), (n, m)),
        ("ij,j->i", (n, m), (m,)),
        ("i,j->ij", (min(n, 19),), (min(m, 19),)),
        ("i,i->", (n,), (n,)),
        ("bi,bij->bj", (2, n), (2, n, 3)),
        ("ai,ib->ba", (3, n), (n, 5)),
    ]
    spec, *shapes = d.one_of(forms)
    a, b = (d.array(shape, np.float32) for shape in shapes)
    return jnp.einsum(spec, a, numbers(d.rng, b.shape, np.float32) if d.below(2) else b)


def lookup(d):
    x, axis = d.with_axis()
    sizes = [1 + d.below(n) for n in x.shape]
    return d.one_of([
        lambda: x[d.index()],
        lambda: x[tuple(d.index((3,)) for _ in x.shape)],
        lambda: jnp.take(x, d.index((2,)), axis, mode="fill", fill_value=7),
        lambda: jnp.take_along_axis(x, d.index(x.shape), axis, mode="clip"),
        lambda: lax.dynamic_slice(x, [d.index() for _ in x.shape], sizes),
    ])()  # fmt: skip


def update(d):
    x, _ = d.with_axis()
    sizes, mode = [1 + d.below(n) for n in x.shape], d.one_of(["drop", "clip"])
    return d.one_of([
        lambda: x.at[d.index()].set(d.array(x.shape[1:], x.dtype), mode=mode),
        lambda: x.at[d.index((4,))].add(d.array((), x.dtype), mode=mode),
        lambda: x.at[..., d.index()].max(2).at[d.index()].min(1).at[0].multiply(2),
        lambda: x.at[:].set(d.like(x)).at[-1].set(3),
        lambda: lax.dynamic_update_slice(x, d.array(sizes, x.dtype), [d.index() for _ in sizes]),
    ])()  # fmt: skip


def control(d):
    x, _ = d.with_axis()
    y, rows, count = d.like(x), d.array((3, *x.shape), x.dtype), d.array((), np.int32) % 4

    def swap(carry, row):
        return (carry[1], carry[0].at[count].add(1) + row), carry[0] - y

    return d.one_of([
        lambda: lax.switch(count, [lambda: x.at[0].set(1), lambda: y, lambda: x + y]),
        lambda: lax.fori_loop(0, count, lambda i, z: z[::-1] + y + i.astype(z.dtype), x),
        lambda: d.one_of(jax.tree.leaves(lax.scan(swap, (x, y), rows, reverse=d.below(2) > 0))),
        lambda: jax.checkpoint(jnp.subtract)(x, y),
    ])()  # fmt: skip


def randomness(d):
    key = jax.random.fold_in(jax.random.key(d.array((), np.int32)), d.array((), np.uint32))
    keys = jax.random.split(key, 3)
    return d.one_of([
        lambda: jax.random.bits(keys[d.array((), np.int32) % 3], d.one_of(SHAPES), np.uint8),
        lambda: jax.random.randint(keys[1], d.one_of(SHAPES), -3, 9),
        lambda: jax.random.bernoulli(key, 0.3, d.one_of(SHAPES)),
        lambda: jax.random.permutation(key, 5),
        lambda: jax.random.key_data(jnp.where(d.array((), np.bool_), key, keys[0])),
    ])()  # fmt: skip


FAMILIES = [arithmetic, unary, integers, choice, layout, reduction, sequence, product, lookup]
FAMILIES += [update, control, randomness]


def _tamed(x):
    x = x.ravel()[:150] if x.size > 400 else x
    return (
        x if x.dtype in (np.bool_, np.uint8) else jnp.clip(x, 0 if x.dtype.kind == "u" else -9, 9)
    )


def random_program(seed, operations, samples):
    """A function of one sample, and a batch of arguments for it."""
    rng = np.random.default_rng(seed)
    picks = Draws(rng, [])
    likes = [(picks.one_of(SHAPES), picks.one_of(DTYPES)) for _ in range(4)]
    batch = [numbers(rng, (samples, *shape), dtype) for shape, dtype in likes]
    shared = [
        jnp.asarray(numbers(rng, picks.one_of(SHAPES), np.float32)),
        numbers(rng, 4, np.int32),
    ]

    def function(sample):
        draws = Draws(np.random.default_rng([seed, 1]), [*map(jnp.asarray, shared), *sample])
        for _ in range(operations):
            draws.pool.append(_tamed(draws.one_of(FAMILIES)(draws)))
        return draws.pool[-math.ceil(operations / 2) :]

    return function, batch
