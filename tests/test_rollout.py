"""The first stage, against plain loops over gymnax's own `step`."""

from functools import cache

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.environments.classic_control.cartpole import EnvState
from probes import Probe, assert_close, bandit, random_params

from jaxpg import MLP, rollout

KEY = jax.random.key(0)
# Primes: several groups of environments, and several blocks of steps.
ENVS, HORIZON = 1031, 47
POLICY = MLP(2, (13,))
PARAMS = random_params(POLICY, np.zeros(4, "f4"), seed=3, scale=0.2)


def episodes(env, policy, params, num_envs, key=KEY, **options):
    play = jax.jit(lambda key: rollout.episodes(env, policy, params, key, num_envs, **options))
    return jax.device_get(play(key))


@cache
def cartpole_episodes():
    return episodes("CartPole-v1", POLICY, PARAMS, ENVS, horizon=HORIZON)


def untrained(outputs, features, **options):
    """A policy that is uniform, or a standard normal, and its parameters."""
    policy = MLP(outputs, (3,), **options)
    return policy, random_params(policy, np.zeros(features, "f4"), scale=0)


def noise_env(limit):
    """Every observation is a fresh draw."""

    def draw(key):
        return jax.random.normal(key, (2,))

    actions = spaces.Box(-9, 9, (2,))
    return Probe(draw, lambda key, seen, action: (draw(key), 0.0, False), limit, actions)


def assert_all_differ(*arrays):
    rows = np.concatenate([np.reshape(array, (-1, 2)) for array in arrays])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_episodes_equal_a_plain_loop_that_takes_the_same_actions():
    played, (env, env_params) = cartpole_episodes(), gymnax.make("CartPole-v1")
    step = jax.jit(jax.vmap(lambda state, action: env.step(KEY, state, action, env_params)))
    seen, alive = played.observation[0], np.ones(ENVS, bool)
    for t in range(HORIZON):
        np.testing.assert_array_equal(played.mask[t], alive)
        np.testing.assert_allclose(played.observation[t], seen * alive[:, None], atol=1e-5)
        state = EnvState(np.full(ENVS, t), *played.observation[t].T)
        seen, _, reward, terminated, _, _ = jax.device_get(step(state, played.action[t]))
        np.testing.assert_array_equal(played.reward[t], reward * alive)
        alive = alive & ~terminated
    assert 0 < played.mask[-1].sum() < ENVS / 2


def test_actions_are_drawn_from_the_policy():
    played = cartpole_episodes()
    probs = jax.jit(jax.vmap(lambda seen: jax.nn.softmax(POLICY.apply(PARAMS, seen))))
    expected = np.asarray(probs(played.observation[played.mask]))
    assert_close(np.asarray(played.distribution.probs())[played.mask], expected, 1e-5)
    surprise = played.action[played.mask] - expected[:, 1]
    assert abs(surprise.sum()) < 4 * np.sqrt(expected.prod(1).sum())


def test_part_of_a_batch_plays_as_it_does_in_the_whole_and_legacy_keys_work():
    legacy, options = jax.random.PRNGKey(0), {"horizon": HORIZON, "first_env": 1020}
    part = episodes("CartPole-v1", POLICY, PARAMS, 11, legacy, **options)
    assert_close(part, jax.tree.map(lambda x: x[:, 1020:], cartpole_episodes()), 1e-4)


def test_no_random_number_is_used_twice_in_whole_episodes():
    played = episodes(noise_env(HORIZON), *untrained(2, 2, initial_std=1.0), 301)
    assert_all_differ(played.observation, played.action)
    for draws in played.observation, played.action:
        assert abs(draws.std() - 1) < 0.02
        assert abs((draws[1:] * draws[:-1]).mean()) < 0.025
        assert abs((draws[:, 1:] * draws[:, :-1]).mean()) < 0.025


def test_segments_run_on_restart_afresh_and_keep_the_final_observation():
    env, (policy, params) = noise_env(limit=3), untrained(2, 2, initial_std=1.0)
    play = jax.jit(lambda key, where: rollout.segment(env, policy, params, key, where, 4))
    positions, first = play(jax.random.key(1), jax.jit(lambda: rollout.start(env, KEY, 5))())
    _, second = play(jax.random.key(2), positions)
    played = jax.tree.map(lambda *parts: np.concatenate(parts), first, second)
    ends = np.arange(8) % 3 == 2
    np.testing.assert_array_equal(played.truncated.T, [ends] * 5)
    assert played.mask.all()
    assert not played.terminated.any()
    going = ~ends[:-1]
    np.testing.assert_array_equal(
        played.next_observation[:-1][going], played.observation[1:][going]
    )
    assert_all_differ(played.observation, played.next_observation[ends], played.action)


def test_the_environment_gets_the_clipped_action_and_the_trajectory_keeps_the_drawn_one():
    env = bandit(lambda action: action[0], spaces.Box(-1, 1, (1,)))
    played = episodes(env, *untrained(1, 1, initial_std=1.0), 1000)
    drawn = played.action[..., 0]
    assert drawn.max() > 2.5
    np.testing.assert_array_equal(played.reward, drawn.clip(-1, 1))
    three = np.full_like(played.action, 3)
    np.testing.assert_allclose(played.distribution.log_prob(three), -5.419, atol=1e-3)


def test_an_episode_stays_ended_whatever_the_environment_does_afterwards():
    def move(key, seen, action):
        poison = jnp.where(seen[0] < 2, 0, jnp.nan)
        return seen + 1, 1 + poison, seen[0] == 1

    played = episodes(Probe(lambda key: jnp.zeros(1), move, limit=5), *untrained(2, 1), 1)
    np.testing.assert_array_equal(played.mask[:, 0], [1, 1, 0, 0, 0])
    np.testing.assert_array_equal(played.reward[:, 0], [1, 1, 0, 0, 0])


@pytest.mark.parametrize(("batch", "repeats"), [(2, 500), (ENVS, 1)])
def test_evaluation_does_not_favour_short_episodes(batch, repeats):
    env = Probe(
        lambda key: 1.0 + 8 * jax.random.bernoulli(key, shape=(1,)),
        lambda key, left, action: (left - 1, 1.0, left[0] == 1),
        limit=30,
    )
    policy, params = untrained(2, 1)

    def evaluate(key):
        return rollout.episode_returns(env, policy, params, key, batch)

    found = np.asarray(jax.jit(lambda: jax.lax.map(evaluate, jax.random.split(KEY, repeats)))())
    assert set(found.ravel()) == {1, 9}
    assert found.mean() == pytest.approx(5, abs=0.45)
