"""Tiny environments and networks whose right answers are known, for the tests to share."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import lax

import jaxpg


@struct.dataclass
class ProbeState(environment.EnvState):
    seen: Any


class Probe(environment.Environment):
    """An environment whose whole state is its observation and the time.

    `start(key)` gives an observation, and `move(key, observation, action)` gives the next one,
    the reward, and whether the episode has terminated.
    """

    def __init__(self, start, move, limit=1, actions=None, observations=None):
        self.start, self.move, self.limit = start, move, limit
        self.actions, self.observations = actions or spaces.Discrete(2), observations

    @property
    def default_params(self):
        return environment.EnvParams(self.limit)

    def reset_env(self, key, params):
        seen = self.start(key)
        return seen, ProbeState(0, seen)

    def step_env(self, key, state, action, params):
        seen, reward, terminated = self.move(key, state.seen, action)
        return seen, ProbeState(state.time + 1, seen), reward, jnp.asarray(terminated), {}

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return self.observations or super().observation_space(params)


def bandit(reward, actions=None, limit=1):
    """Pays `reward(action)` at every step, and shows nothing."""
    return Probe(lambda key: jnp.ones(1), lambda _, x, a: (x, reward(a), False), limit, actions)


@struct.dataclass
class Tables(environment.EnvParams):
    start: Any = None  # (state,) probabilities
    transition: Any = None  # (state, action, next state) probabilities
    reward: Any = None  # (state, action)
    terminal: Any = None  # (state,) whether arriving there ends the episode


class Tabular(Probe):
    """A finite MDP. Its tables are its parameters, so one compiled function serves many probes."""

    def __init__(self, tables):
        self.tables = tables
        self.observations, self.actions = map(spaces.Discrete, tables.reward.shape)

    @property
    def default_params(self):
        return self.tables

    def reset_env(self, key, params):
        seen = _draw(key, params.start)
        return seen, ProbeState(0, seen)

    def step_env(self, key, state, action, params):
        seen = _draw(key, params.transition[state.seen, action])
        reward = params.reward[state.seen, action]
        return seen, ProbeState(state.time + 1, seen), reward, params.terminal[seen], {}


def _draw(key, probabilities):
    return (jax.random.uniform(key) >= probabilities.cumsum()[:-1]).sum(dtype=jnp.int32)


def corridor(rewards, limit=100, terminates=True):
    """Tables in which every action leads from state i to i + 1, and pays `rewards[i]`."""
    states = len(rewards) + 1
    following = np.eye(states)[np.minimum(np.arange(states) + 1, states - 1)]
    return Tables(
        max_steps_in_episode=limit,
        start=jnp.asarray(np.eye(states)[0]),
        transition=jnp.asarray(np.stack([following] * 2, axis=1)),
        reward=jnp.asarray(np.array([[*rewards, 0]] * 2, float).T),
        terminal=jnp.asarray((np.arange(states) == states - 1) & terminates),
    )


def expected_return(tables, probabilities):
    """By backward induction, for a (state, action) table of a policy's probabilities."""
    value = jnp.zeros(len(tables.start))
    for _ in range(tables.max_steps_in_episode):
        worth = tables.reward + tables.transition @ jnp.where(tables.terminal, 0, value)
        value = (probabilities * worth).sum(1)
    return tables.start @ value


class Table(nn.Module):
    """One row of outputs per integer observation: a tabular policy or critic, starting at 0."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, observation):
        return self.param("table", nn.initializers.zeros, self.shape)[observation]


def table(values):
    """The variables of a `Table`."""
    return {"params": {"table": jnp.asarray(values, jnp.float32)}}


def flat(tree):
    """Every number in a pytree, as one NumPy vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def random_like(shapes, seed=0, scale=0.5):
    """Weights far from their tidy starting values, made without compiling anything."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(x.dtype), shapes)


def random_params(network, observation, seed=0, scale=0.5):
    return random_like(jax.eval_shape(network.init, jax.random.key(0), observation), seed, scale)


def assert_close(actual, expected, tolerance=1e-4):
    """Pytrees agree leaf by leaf, relative to the largest entry of each."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(found) == np.shape(wanted)
        margin = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=margin, equal_nan=False)


def every_operation(x, searches=True):
    """A vector made from four numbers by every operation that the kernels allow."""
    a, b, c, _ = x
    i, j, p, q = (2 * a).astype(int), (2 * b).astype(int), a > 0, b < c
    reals = [
        *(a + b, a - b, a * b, a / (1 + b**2), -a, abs(a), a**3 / 50, (1 + abs(a)) ** -2),
        *(jnp.square(a), jnp.sqrt(abs(a)), lax.rsqrt(1 + abs(a)), jnp.log(1 + abs(a))),
        *(jnp.sin(a), jnp.cos(a), jnp.tanh(a), jnp.arctan2(a, b), lax.erf(a), jnp.exp(-abs(a))),
        *(jnp.floor(a), jnp.ceil(a), jnp.round(a), jnp.sign(a), a % 1.5, jax.nn.sigmoid(a)),
        *(jnp.maximum(a, b), jnp.minimum(a, b), lax.clamp(-1.0, a, 1.0), jax.nn.relu(a)),
        x[abs(i) & 3],
        *(x[::-1] * jnp.arange(4))[1:3],
        x.reshape(2, 2).T[0, 1],
        x.reshape(2, 2).ravel()[1],
        *lax.pad(x, b, [(-1, 2, 1)])[1:7:2],
        jnp.split(x, [1])[1][1],
        jax.grad(lambda y: y * y)(a),
        lax.stop_gradient(a),
        jnp.concatenate([x, jnp.broadcast_to(jnp.copy(b), 2)])[5],
    ]
    integers = [
        *(i + j, i - j, i * j, -i, abs(i), i**2, jnp.square(i), jnp.maximum(i, j)),
        *(jnp.minimum(i, j), lax.clamp(-1, i, 1), i & j, i | j, i ^ j, ~i, jnp.where(p, i, j)),
    ]
    flags = [
        *(f(u, v) for f in (lax.eq, lax.ne, lax.ge, lax.le) for u, v in ((a, b), (i, j))),
        *(i > j, i < j, p & q, p | q, p ^ q, ~p, p == q, p != q, jnp.where(p, q, c > 1)),
        i.astype(bool),
    ]
    reals += [x.sum(), x.max(), x.min(), x.prod() / 50]
    flags += [(x > 0).any(), (x > 0).all(), *([x.argmax() == 2] if searches else [])]
    return [jnp.stack(group).astype(float) for group in (reals, integers, flags)]


_MOVES = (
    lambda x: x.reshape(2, 3).T.ravel(),
    lambda x: x.reshape(3, 2).reshape(2, 3)[::-1].ravel(),
    lambda x: x - x.max(),
    lambda x: x + x.reshape(2, 3).min((0, 1)),
    lambda x: (x.reshape(2, 3) * x.reshape(2, 3).max(1, keepdims=True)).ravel() / 2,
    lambda x: jnp.concatenate([x.reshape(3, 2).sum(0)] * 3) - x,
    lambda x: x + x[:3].prod() / 8,
    lambda x: x * x[x.argmax() - 2] / 2,
    lambda x: jnp.concatenate([lax.dynamic_slice(x, [(x > 0).sum()], [2]), x[2:]]),
    lambda x: jnp.stack([x[5], 1.0, x[0], x[1], x[1], x[2]]),
    lambda x: jnp.where((x > 1).any(), x, lax.stop_gradient(x[::-1])),
    jax.nn.relu,
)


def small_program(seed):
    """A random function from six numbers to one, exact on whole numbers so that ties stay ties."""
    moves = np.random.default_rng(seed).choice(_MOVES, 4)
    return lambda x: (functools.reduce(lambda x, move: move(x), moves, x) * np.arange(1, 7)).sum()


def assert_same_state(actual, expected):
    """Bit for bit."""

    def raw(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    actual, expected = jax.tree.map(raw, (actual, expected))
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected)


def assert_refused(outcome, cause):
    """Of a command: in one line."""
    status, out, err = outcome
    assert status != 0
    assert not out
    assert err.count("\n") == 1
    assert cause in err


def small_policy():
    return nn.Sequential([nn.Dense(3), nn.tanh, nn.Dense(2)])


small_critic = nn.Dense(1)


def coin():
    """For the command line, as `probes:coin`."""
    return bandit(lambda action: 1.0 * action)


def pictures():
    """A patch in one of two colours, on a dim, noisy ground. Naming the colour pays."""

    def start(key):
        colour, ground = jax.random.split(key)
        picture = jax.random.randint(ground, (8, 8, 3), 40, 60)
        picture = picture.at[2:5, 2:5, jax.random.randint(colour, (), 0, 2)].set(255)
        return picture.astype(jnp.uint8)

    def move(key, seen, action):
        return seen, 1.0 * (action == seen[3, 3].argmax()), True

    return Probe(start, move, observations=spaces.Box(0, 255, (8, 8, 3), jnp.uint8))


def choosing(sizes, mask_shape=None):
    """A discrete action, or with several `sizes` a multi-discrete one, under a random mask.

    The last allowed choices pay most, and a forbidden one pays -1000.
    """

    def reset(key):
        number, mask = jax.random.split(key)
        seen = {"x": jax.random.normal(number, (1,))}
        if mask_shape:
            seen["action_mask"] = jax.random.bernoulli(mask, 0.6, mask_shape)
        return seen, seen

    def step(key, seen, action):
        reward, mask = jnp.sum(action), seen.get("action_mask")
        if mask_shape == sizes:
            index = tuple(jnp.atleast_1d(action))
            reward = jnp.where(
                functools.reduce(lambda x, i: x[i], index, mask) | ~mask.any(), reward, -1000
            )
        return *reset(key), reward, seen["x"][0] > 1

    space = spaces.Tuple([*map(spaces.Discrete, sizes)]) if sizes[1:] else spaces.Discrete(*sizes)
    return jaxpg.envs.from_functions(reset, step, space, 5)
