"""Actions and observations that are far from size one, or are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import Probe, assert_close, bandit, pictures

import jaxpg
from jaxpg import normalization
from jaxpg.envs.resolve import as_task

KEY = jax.random.key(0)
LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("name", ["reinforce", "a2c"])
def test_learning_is_the_same_in_any_box(name):
    def greedy_share(low, high):
        def reward(action):
            return -abs((action[0] - low) / (high - low) - 0.65)

        algo = getattr(jaxpg, name)(bandit(reward, spaces.Box(low, high, (1,))), hidden=(8,))
        state, _ = algo.train(algo.init(KEY), 400)
        return (algo.act(state, KEY, [1.0], greedy=True)[0] - low) / (high - low)

    bounds = jnp.array([[-1, 15, -2000, 0], [1, 30, 2000, 1e-3]])
    shares = jax.jit(jax.vmap(greedy_share))(*bounds)
    np.testing.assert_allclose(shares, 0.65, atol=0.07)
    np.testing.assert_allclose(shares, shares[0], atol=0.01)


def test_each_dimension_starts_at_its_centre_and_an_open_one_inside_its_bound():
    low = np.array([15, -np.inf, -LARGEST, 5, -np.inf, 3], "f4")
    high = np.array([30, np.inf, LARGEST, np.inf, -7, 3], "f4")
    algo = jaxpg.ppo(bandit(jnp.sum, spaces.Box(low, high, (6,))), initial_std=0.5)
    first = algo.distribution(algo.init(KEY), [0.0])
    np.testing.assert_allclose(first.mean, [22.5, 0, 0, 5, -7, 3])
    np.testing.assert_allclose(np.exp(first.log_std), [3.75] + [0.5] * 5, rtol=1e-6)
    assert hash(algo.policy)  # so that it can be a static argument


def test_the_closed_form_in_a_box_equals_autodiff():
    class Plain(jaxpg.MLP):
        """Only the built-in class itself gets the closed form."""

    env = bandit(lambda action: action[0] * action[1], spaces.Box(np.array([2, -9]), 5, (2,)))
    units = {"action_center": (3.5, -2), "action_scale": (1.5, 7)}
    updated = []
    for network in {"hidden": (5,)}, {"policy": Plain(2, (5,), initial_std=1.0, **units)}:
        algo = jaxpg.reinforce(env, optimizer=optax.sgd(0.1), **network)
        updated.append(algo.step(algo.init(KEY))[0].params)
    assert_close(*updated)


@pytest.mark.parametrize("name", ["reinforce", "ppo"])
def test_pixels_are_learned_from(name):
    options = {"rollout_steps": 4, "learning_rate": 3e-4} if name == "ppo" else {}
    algo = getattr(jaxpg, name)(pictures(), **options)
    assert algo.evaluate(algo.train(algo.init(KEY), 100)[0], KEY).mean() > 0.9


@pytest.mark.parametrize(
    ("dtype", "space", "scaled"),
    [
        (jnp.uint8, spaces.Box(0, 255, (2,), jnp.uint8), [0.2, 1 / 255]),
        (jnp.uint8, spaces.Box(-np.inf, np.inf, (2,)), [0.2, 1 / 255]),
        (jnp.int32, spaces.Box(0, 255, (2,), jnp.int32), [0.2, 1 / 255]),
        (jnp.float32, spaces.Box(0, 255, (2,)), [0.2, 1 / 255]),
        (jnp.uint8, spaces.Box(0, 60, (2,), jnp.uint8), [51, 1]),
        (jnp.float32, spaces.Box(-100, 100, (2,)), [51, 1]),
        (jnp.float32, spaces.Box(0, np.array([51, 900]), (2,)), [2, 1]),
        (jnp.float32, spaces.Box(0, np.array([np.inf, 900]), (2,)), [51, 1]),
    ],
)
def test_what_the_networks_see_follows_from_the_space(dtype, space, scaled):
    seen = np.array([51, 1], dtype)
    whole = spaces.Dict({"label": spaces.Discrete(2), "x": space})
    env = Probe(lambda key: {"label": 1, "x": seen}, lambda _, x, a: (x, 0.0, True), 1, None, whole)
    algo = jaxpg.a2c(env, hidden=(4,))
    for network in algo.policy, algo.critic:
        assert_close(network.features({"label": 1, "x": seen}), np.array([0, 1, *scaled]), 1e-6)


def test_normalised_pixels_are_not_scaled_twice():
    assert as_task(pictures()).encodings.pixels == (True,)
    assert jaxpg.reinforce(pictures(), normalize_observations=True).policy.pixels == ()


@jax.jit
def moments_of(first, second):
    moments = normalization.RunningMoments.start((3,))
    for batch in first, second:
        moments = moments.updated(batch, jnp.ones(batch.shape[:2], bool), None)
    return moments


@given(seed=st.integers(0, 999), bad=st.sampled_from([np.inf, -np.inf, np.nan, LARGEST]))
def test_each_feature_has_the_statistics_of_its_own_finite_values(seed, bad):
    rng = np.random.default_rng(seed)
    values = rng.normal([100, -5, 0], [1, 3, 1], (10, 4, 3)).astype("f4")
    spoiled = rng.random(values.shape) < [0, 0.3, 1]
    moments = moments_of(*np.split(np.where(spoiled, np.float32(bad), values), 2))
    wanted = np.ma.array(values, float, mask=spoiled).reshape(-1, 3)
    np.testing.assert_array_equal(moments.count, wanted.count(0))
    np.testing.assert_allclose(moments.mean, wanted.mean(0).filled(0), rtol=1e-4)
    np.testing.assert_allclose(moments.variance, wanted.var(0).filled(1), rtol=1e-3)


def test_an_infinite_reward_does_not_reach_later_episodes():
    reward, ended = jnp.array([[jnp.inf], [1], [1]]), jnp.array([[True], [False], [False]])
    assert normalization.discounted_so_far(reward, ended, 0.5, jnp.zeros(1))[-1] == 1.5
