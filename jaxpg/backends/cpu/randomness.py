"""JAX's random keys. Each entry of a draw is a hash of its own, so unused ones cost nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpg.backends.cpu.arrays import Array, Like, Place, Shape, flat_index
from jaxpg.backends.cpu.vectors import KEY, UINT, Vector, where
from jaxpg.backends.lanes import threefry

_HASH_COST = 80


def _words(key: Vector) -> tuple[Vector, Vector]:
    return key.astype(UINT), (key >> 32).astype(UINT)


def _key(first: Vector, second: Vector) -> Vector:
    return first.astype(KEY) | second.astype(KEY) << 32


def _hashes(keys: Array, shape: Shape, dtype: np.dtype, finish: Callable[..., Vector]) -> Array:
    def recipe(place: Place) -> Vector:
        key, count = keys[place[: len(keys.shape)]], flat_index(place[len(keys.shape) :], shape)
        return finish(*threefry.hashed(_words(key), keys.code.constant(0).like(count).astype(UINT)))

    return Array(keys.code, Like((*keys.shape, *shape), dtype), recipe, [keys.kept()], _HASH_COST)


def _bits(keys: Array, *, bit_width: int, shape: Shape) -> Array:
    dtype = np.dtype(f"uint{bit_width}")
    return _hashes(keys, shape, dtype, lambda a, b: (a ^ b).astype(dtype))


def _fold_in(keys: Array, data: Array) -> Array:
    def recipe(place: Place) -> Vector:
        key, count = (x[place[: len(x.shape)]] for x in (keys, data))
        return _key(*threefry.hashed(_words(key), count))

    like = Like(np.broadcast_shapes(keys.shape, data.shape), KEY)
    return Array(keys.code, like, recipe, [keys, data], _HASH_COST)


def _seed(seeds: Array, **_: Any) -> Array:
    def recipe(place: Place) -> Vector:
        return seeds[place].astype(UINT).astype(KEY) << 32

    return Array(seeds.code, Like(seeds.shape, KEY), recipe, [seeds])


def _wrap(words: Array, **_: Any) -> Array:
    def recipe(place: Place) -> Vector:
        return _key(words[*place, 0], words[*place, 1])

    return Array(words.code, Like(words.shape[:-1], KEY), recipe, [words])


def _unwrap(keys: Array) -> Array:
    def recipe(place: Place) -> Vector:
        return where(place[-1] == 0, *_words(keys[place[:-1]]))

    return Array(keys.code, Like((*keys.shape, 2), UINT), recipe, [keys.kept()])


RULES: dict[str, Callable[..., Any]] = {
    "random_bits": _bits,
    "random_clone": lambda keys: keys,
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_split": lambda keys, shape: _hashes(keys, shape, KEY, _key),
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
}
