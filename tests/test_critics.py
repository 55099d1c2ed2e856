"""The learned baseline, A2C and PPO, on probes whose values are known."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from probes import Probe, Table, Tabular, assert_close, bandit, corridor, flat, table

import jaxpg
from jaxpg.algorithms.minibatches import step_indices
from jaxpg.algorithms.sharding import split_batch
from jaxpg.options import PPOOptions
from jaxpg.runs import log

KEY = jax.random.key(0)
ONE_STEP = {"a2c": {"normalize_advantages": False}}
ONE_STEP["ppo"] = ONE_STEP["a2c"] | {"epochs": 1, "minibatches": 1}


def tabular(name, tables, **options):
    states = len(tables.start)
    networks = {"policy": Table((states, 2)), "critic": Table((states,))}
    return getattr(jaxpg, name)(Tabular(tables), **networks | options)


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_terminal_state_does_not(name):
    def target(limit, terminates):
        tables = corridor([1]).replace(terminal=jnp.array([False, terminates]))
        options = {"num_envs": 1, "rollout_steps": 3, "gamma": 0.9} | ONE_STEP[name]
        algo = tabular(
            name, tables.replace(max_steps_in_episode=limit), optimizer=optax.sgd(1.0), **options
        )
        # One such step moves a tabular critic to its target. The reset observation is worth 100.
        state, _ = algo.step(algo.init(KEY).replace(critic_params=table([100, 10])))
        return state.critic_params["params"]["table"]

    found = jax.vmap(target)(jnp.array([1, 9, 1]), jnp.array([False, True, True]))
    np.testing.assert_allclose(found, [[10, 10], [1, 10], [1, 10]], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reinforce", {"baseline": "value"}),
        ("a2c", {"rollout_steps": 2}),
        ("ppo", {"rollout_steps": 5}),
    ],
)
def test_the_critic_learns_the_discounted_values(name, options):
    algo = tabular(
        name, corridor([1, 2, 4]), gamma=0.5, num_envs=4, optimizer=optax.sgd(0.5), **options
    )
    state, _ = algo.train(algo.init(KEY), 200)
    np.testing.assert_allclose(state.critic_params["params"]["table"][:3], [3, 4, 4], atol=1e-3)


def test_the_policy_loss_sends_no_gradient_into_the_critic():
    # The right values leave the critic's own loss flat, though advantages are not zero.
    tables = corridor([0]).replace(reward=jnp.array([[1.0, -1.0], [0, 0]]))
    algo = tabular("a2c", tables, optimizer=optax.sgd(1.0), rollout_steps=1, **ONE_STEP["a2c"])
    state, metrics = algo.step(algo.init(KEY))
    np.testing.assert_allclose(flat(state.critic_params), [metrics.episode_return, 0], atol=1e-6)
    np.testing.assert_allclose(flat(state.params), [0.5, -0.5, 0, 0], atol=1e-6)


def test_reported_returns_are_raw_and_whole_and_never_made_up():
    algo = tabular(
        "ppo", corridor([2] * 5), num_envs=4, rollout_steps=2, gamma=0.9, scale_rewards=True
    )
    _, metrics = algo.train(algo.init(KEY), 5)
    np.testing.assert_array_equal(metrics.episodes, [0, 0, 4, 0, 4])
    np.testing.assert_array_equal(metrics.episode_return, [np.nan, np.nan, 10, np.nan, 10])
    np.testing.assert_array_equal(metrics.episode_length, [np.nan, np.nan, 5, np.nan, 5])


def test_one_full_batch_step_of_ppo_is_a2c():
    def update(name):
        env = bandit(lambda action: 1.0 * action)
        options = {"hidden": (5,), "rollout_steps": 1, "num_envs": 4096, "entropy_coef": 0.1}
        algo = getattr(jaxpg, name)(env, optimizer=optax.sgd(1.0), **options | ONE_STEP[name])
        before = algo.init(KEY)
        return flat(algo.step(before)[0].params) - flat(before.params)

    assert_close(update("ppo"), update("a2c"), 0.06)  # they play different random numbers


def test_clip_stops_ppo_once_a_probability_has_moved_that_far():
    def probability(clip):
        tables = corridor([0]).replace(reward=jnp.array([[-1.0, 1.0], [0, 0]]))
        options = {"rollout_steps": 1, "epochs": 400, "minibatches": 1, "entropy_coef": 0}
        algo = tabular("ppo", tables, clip=clip, optimizer=optax.sgd(0.005), **options)
        return algo.distribution(algo.step(algo.init(KEY))[0], 0).probs()[1]

    found = jax.vmap(probability)(jnp.array([0.1, 0.2, 0.4]))
    np.testing.assert_allclose(found, [0.55, 0.6, 0.7], atol=0.003)


def test_ppos_diagnostics_equal_those_worked_out_from_its_policies():
    tables = corridor([0]).replace(reward=jnp.array([[-1.0, 1.0], [0, 0]]))
    options = {"rollout_steps": 1, "minibatches": 1, "entropy_coef": 0, "optimizer": optax.sgd(0.5)}
    once, twice = (tabular("ppo", tables, epochs=n, clip=0.24, **options) for n in (1, 2))
    (moved, first), (_, second) = (algo.step(algo.init(KEY)) for algo in (once, twice))
    assert first.approx_kl == first.clip_fraction == 0

    # The second of two epochs sees the first one's policy. The mean reward counts the actions.
    ratios = 2 * np.array(once.distribution(moved, 0).probs())
    shares = np.array([1 - first.episode_return, 1 + first.episode_return]) / 2
    assert second.approx_kl == pytest.approx(shares @ (ratios - 1 - np.log(ratios)) / 2, rel=1e-4)
    assert second.clip_fraction == pytest.approx(shares @ (abs(ratios - 1) > 0.24) / 2)
    assert second.clip_fraction > 0
    assert second.by_name().keys() - first._fields == set(log.DIAGNOSTICS)
    assert not hasattr(second, "value_of_nothing")


def test_each_epoch_deals_out_every_sample_once():
    options = PPOOptions("CartPole-v1", num_envs=6, rollout_steps=10, minibatches=4)
    first, second = step_indices(options, split_batch(None, 6), KEY)[:2]
    assert sorted(first.ravel().tolist()) == list(range(60))
    assert set(first[0].tolist()) != set(second[0].tolist())


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo"])
def test_continuous_actions_find_the_best_one(name):
    env = bandit(
        lambda action: -((action - jnp.array([0.5, -1])) ** 2).sum(), spaces.Box(-2, 2, (2,))
    )
    algo = getattr(jaxpg, name)(
        env, hidden=8, initial_std=0.25, learning_rate=0.01, decay_updates=150
    )
    state, _ = algo.train(algo.init(KEY), 150)
    np.testing.assert_allclose(algo.act(state, KEY, [1.0], greedy=True), [0.5, -1], atol=0.1)


def test_observation_statistics_are_learned_in_training_and_frozen_after():
    def start(key):
        return jnp.array([1000.0, -5]) + jnp.array([1, 0.01]) * jax.random.normal(key, (2,))

    env = Probe(start, lambda _, seen, action: (seen, 1.0 * (action == (seen[0] > 1000)), True))
    algo = jaxpg.a2c(env, normalize_observations=True, hidden=(8,), learning_rate=0.03)
    state, _ = algo.train(algo.init(KEY), 100)
    (statistics,) = state.observation_stats
    np.testing.assert_allclose(statistics.mean, [1000, -5], atol=0.02)
    np.testing.assert_allclose(statistics.variance, [1, 1e-4], rtol=0.03)
    assert algo.evaluate(state, KEY, 1000).mean() > 0.9
    scaled = (np.array([1000.5, -5]) - statistics.mean) / np.sqrt(statistics.variance)
    found = algo.distribution(state, np.array([1000.5, -5])).logits
    assert_close(found, algo.policy.apply(state.params, scaled), 1e-3)


def test_scaled_rewards_make_learning_blind_to_their_size():
    def learned(size):
        algo = jaxpg.a2c(
            bandit(lambda action: size * action, limit=4), scale_rewards=True, hidden=(4,)
        )
        return algo.train(algo.init(KEY), 5)[0].critic_params

    small, large = jax.vmap(lambda size: jax.flatten_util.ravel_pytree(learned(size))[0])(
        jnp.array([1e-3, 1e3])
    )
    assert_close(small, large, 1e-3)
