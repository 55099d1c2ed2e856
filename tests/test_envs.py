"""Every gymnax environment, wrapped ones, and users' own."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax import wrappers
from gymnax.environments import spaces
from probes import Probe, bandit

import jaxpg
from jaxpg.backends.cpu import compiler

KEY = jax.random.key(0)
# MNISTBandit downloads its images when it is made.
NAMES = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]
# One of each odd kind: integer observations, a label, integer rewards, its own `step`, a float
# limit, images. The others are traced, which catches all that depends on shapes and types.
COMPILED = [
    "FourRooms-misc",
    "FrozenLake-misc",
    "DeepSea-bsuite",
    "BernoulliBandit-misc",
    "Breakout-MinAtar",
]


@pytest.mark.parametrize("name", NAMES)
@compiler.dry_run()  # kernels are written, and not compiled
def test_every_environment_traces(name):
    plain = jaxpg.reinforce(name.upper(), hidden=(4,), backend="reference")
    for algo in plain, jaxpg.a2c(name, hidden=(4,)):
        state = jax.eval_shape(algo.init, KEY)
        after, _ = jax.eval_shape(algo.step, state)
        assert after == state


@pytest.mark.parametrize("name", COMPILED)
def test_odd_environments_train(name):
    algo = jaxpg.reinforce(name, hidden=(4,), num_envs=3, horizon=8, entropy_coef=0.1)
    metrics = jax.jit(lambda: algo.step(algo.init(KEY))[1])()
    assert 0 < metrics.grad_norm < np.inf
    assert 3 <= metrics.env_steps <= 24


@pytest.mark.parametrize("name", ["reinforce", "a2c"])
def test_the_sticky_action_wrapper_takes_effect(name):
    def mean_return(env):
        algo = getattr(jaxpg, name)(env, hidden=(4,))
        return jax.jit(lambda: algo.step(algo.init(KEY))[1].episode_return)()

    env = bandit(lambda action: 1.0 * action, limit=4)
    assert mean_return(wrappers.StickyActionWrapper(env, 1.0)) == 0
    assert mean_return(wrappers.LogWrapper(env)) > 1.5


def test_the_flatten_wrapper_takes_effect():
    env = wrappers.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])
    algo = jaxpg.ppo(env, hidden=(4,), num_envs=4)
    state, metrics = algo.step(algo.init(KEY))
    assert state.actors.positions.observation.shape == (4, 50)
    assert metrics.episode_length == 9


def test_pytree_observations_with_labels_are_learned_from():
    def start(key):
        label, number = jax.random.split(key)
        return {"label": jax.random.randint(label, (), 0, 3), "x": (jax.random.normal(number),)}

    def move(key, seen, action):
        return seen, 1.0 * (action == (seen["label"] == 1) ^ (seen["x"][0] > 0)), True

    space = spaces.Dict({"label": spaces.Discrete(3), "x": spaces.Tuple([spaces.Box(-9, 9, ())])})
    algo = jaxpg.reinforce(Probe(start, move, observations=space), num_envs=256, hidden=(32,))
    state, metrics = algo.train(algo.init(KEY), 300)
    assert metrics.episode_return[-10:].mean() > 0.9
    assert algo.act(state, KEY, {"label": 1, "x": (-1.0,)}, greedy=True) == 1


def test_actions_reach_the_environment_in_its_shape_and_bounds():
    algo = jaxpg.reinforce(bandit(jnp.sum, spaces.Box(-0.1, 0.1, (2, 3))), hidden=(4,))
    action = algo.act(algo.init(KEY), KEY, np.ones(1))
    assert action.shape == (2, 3)
    assert abs(action).max() == pytest.approx(0.1)


def test_gymnax_may_be_named_as_a_suite():
    assert jaxpg.reinforce("Gymnax/cartpole_v1").env is jaxpg.reinforce("CartPole-v1").env
    assert jaxpg.preset("gymnax/cartpole_v1").solved == 475
