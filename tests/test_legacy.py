"""Environments and wrappers as they were written for gymnax 0.0.x."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax import wrappers
from gymnax.environments import environment, spaces
from probes import Probe

import jaxpg
from jaxpg import rollout

KEY = jax.random.key(0)
LIMIT = environment.EnvParams(max_steps_in_episode=3)


@struct.dataclass
class Timed(environment.EnvState):
    x: Any


@struct.dataclass
class Timeless:
    x: Any
    count: Any


@struct.dataclass
class Empty:
    pass


def first(key):
    """An episode ends at a multiple of 10, or after three steps: at 3, 10, 18, or by both at 30."""
    return jnp.array([0.0, 9.0, 15.0, 27.0])[jax.random.randint(key, (), 0, 4)]


class Counting(environment.Environment):
    default_params = LIMIT

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return (x := first(key))[None], Timed(0, x)

    def step_env(self, key, state, action, params):
        state = Timed(state.time + 1, state.x + 1)
        info = {"discount": self.discount(state, params)}
        return state.x[None], state, 1.0, self.is_terminal(state, params), info

    def is_terminal(self, state, params):
        return (state.x % 10 == 0) | (state.time >= params.max_steps_in_episode)


class LimitOnItself(Counting):
    """Its parameters still have the placeholder."""

    default_params, max_steps_in_episode = environment.Environment.default_params, 3

    def is_terminal(self, state, params):
        return (state.x % 10 == 0) | (state.time >= self.max_steps_in_episode)


class NoTime(environment.Environment):
    default_params, action_space = LIMIT, Counting.action_space

    def reset_env(self, key, params):
        return (x := first(key))[None], Timeless(x, 0)

    def step_env(self, key, state, action, params):
        state = Timeless(state.x + 1, state.count + 1)
        limit = getattr(params, "max_steps_in_episode", 3)
        return state.x[None], state, 1.0, (state.x % 10 == 0) | (state.count >= limit), {}


class HiddenLimit(NoTime):
    default_params = Empty()


class OwnBase:
    """With a copy of the old base class's automatic reset."""

    default_params, action_space, reset = LIMIT, Counting.action_space, NoTime.reset_env

    def step(self, key, state, action, params):
        *stepped, reward, done, info = NoTime.step_env(self, key, state, action, params)
        pairs = self.reset(key, params), tuple(stepped)
        return *jax.tree.map(lambda a, b: jnp.where(done, a, b), *pairs), reward, done, info


class Negated:
    """A wrapper that unpacks five values, and knows nothing of final observations."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return -observation, state

    def step(self, key, state, action, params=None):
        observation, state, reward, done, info = self._env.step(key, state, action, params)
        return -observation, state, reward, done, info


def modern():
    return Probe(lambda key: first(key)[None], lambda _, x, a: (x + 1, 1.0, x[0] % 10 == 9), 3)


def ends(env):
    """The observations at which episodes were truncated, were terminated, and began."""

    @jax.jit
    def play():
        policy = SimpleNamespace(apply=lambda *_: jnp.zeros(2))
        start = rollout.start(env, KEY, 8)
        return rollout.segment(env, policy, None, KEY, start, 12, backend="reference")[1]

    played = jax.device_get(play())
    ended, last = played.terminated | played.truncated, played.observation[..., 0]
    cut = played.next_observation[played.truncated & ~played.terminated, 0]
    return set(cut), set(last[played.terminated]), set(last[1:][ended[:-1]])


@pytest.mark.parametrize(
    "env",
    [
        Counting(),
        LimitOnItself(),
        NoTime(),
        OwnBase(),
        wrappers.LogWrapper(Counting()),
        Negated(Negated(LimitOnItself())),
        wrappers.LogWrapper(Negated(Negated(modern()))),
    ],
    ids=lambda env: type(env).__name__,
)
def test_the_time_limit_is_told_from_a_termination_and_shows_the_final_observation(env):
    assert ends(env) == ({3, 18}, {9, 29}, {0, 9, 15, 27})


def test_the_final_observation_goes_through_a_wrapper_and_the_original_is_untouched():
    env = Negated(inner := Counting())
    assert ends(env)[0] == {-3, -18}
    assert (vars(env), vars(inner)) == ({"_env": inner}, {})


def test_a_limit_that_cannot_be_told_apart_is_a_termination():
    assert ends(HiddenLimit())[:2] == (set(), {2, 9, 17, 29})


@pytest.mark.parametrize(
    ("name", "env"), [("reinforce", HiddenLimit()), ("ppo", Negated(Counting()))]
)
def test_they_train_and_are_evaluated(name, env):
    algo = getattr(jaxpg, name)(env, hidden=2, num_envs=4)
    state, metrics = algo.step(algo.init(KEY))
    assert 1 <= metrics.episode_length <= 3
    assert set(np.asarray(algo.evaluate(state, KEY))) == {1, 3}


def test_one_that_reads_the_placeholder_limit_is_refused():
    kind = type("Own", (Counting,), {"default_params": environment.Environment.default_params})
    with pytest.raises(ValueError, match="max_steps_in_episode is 1"):
        jaxpg.ppo(kind())
