"""REINFORCE from end to end, against exact gradients, hand-worked ones and Gymnasium."""

import subprocess
import sys
from functools import cache

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import (
    Table,
    Tables,
    Tabular,
    assert_close,
    bandit,
    corridor,
    expected_return,
    flat,
    table,
)

import jaxpg
from jaxpg.algorithms.state import Counter
from jaxpg.rollout import Trajectory

KEY = jax.random.key(0)


@cache
def default():
    return jaxpg.reinforce("CartPole-v1")


@cache
def trained():
    return default().train(default().init(KEY), 100)


@pytest.mark.parametrize(
    ("returns", "baseline", "num_envs", "backend"),
    [
        ("to_go", "leave_one_out", 3, "xla"),
        ("to_go", "leave_one_out", 3, "reference"),
        ("trajectory", "leave_one_out", 3, "xla"),
        ("to_go", "none", 1, "xla"),
        ("trajectory", "none", 3, "xla"),
        ("to_go", "value", 3, "xla"),
    ],
)
def test_the_mean_update_is_the_exact_gradient(returns, baseline, num_envs, backend):
    rng = np.random.default_rng(0)
    tables = Tables(
        max_steps_in_episode=4,
        start=jnp.array([0.6, 0.4, 0, 0]),
        transition=jnp.asarray(rng.dirichlet(np.ones(4), (4, 2))),
        reward=jnp.asarray(rng.normal(0, 0.5, (4, 2)) + np.array([0, 1.5])),
        terminal=jnp.arange(4) == 3,
    )
    logits, critic = rng.normal(size=(4, 2)), Table((4,)) if baseline == "value" else None
    options = {"returns": returns, "baseline": baseline, "num_envs": num_envs, "critic": critic}
    algo = jaxpg.reinforce(
        Tabular(tables),
        policy=Table((4, 2)),
        optimizer=optax.sgd(1.0),
        gamma=1,
        backend=backend,
        **options,
    )

    def update(key):
        state = algo.init(key, table(logits))
        if critic:
            state = state.replace(critic_params=table([3, -1, 2, 0]))
        return algo.step(state)[0].params["params"]["table"] - logits

    updates = np.float64(jax.jit(jax.vmap(update))(jax.random.split(KEY, 40_000)))
    exact = jax.grad(lambda x: expected_return(tables, jax.nn.softmax(x)))(logits)
    error = updates.std(0) / np.sqrt(len(updates))
    assert (abs(updates.mean(0) - exact) <= 4 * error + 1e-6).all()
    # A baseline that included its own episode would lose a third of the gradient.
    assert abs(exact).max() / 3 > 8 * error.max()


def test_the_textbook_gradient_equals_one_worked_out_in_numpy(monkeypatch):
    rng = np.random.default_rng(0)
    seen, actions, length = rng.normal(size=(1500, 4)), rng.integers(2, size=1500), 23
    mask = np.arange(1500) < length
    episode = Trajectory(*(jnp.asarray(x)[:, None] for x in (seen, actions, 1.0 * mask, mask)))
    monkeypatch.setattr("jaxpg.rollout.episodes", lambda *_, **__: episode)
    algo = jaxpg.preset("textbook").build()
    before = algo.init(KEY)
    after, _ = algo.step(before)

    (b1, w1), (b2, w2) = (map(np.float64, x.values()) for x in before.params["params"].values())
    to_go = np.array([sum(0.99**k for k in range(length - t)) for t in range(length)])
    weights = (to_go - to_go.mean()) / (to_go.std(ddof=1) + 1e-8)
    hidden = np.maximum(seen[:length] @ w1 + b1, 0)
    odds = np.exp(hidden @ w2 + b2)
    outer = weights[:, None] * (np.eye(2)[actions[:length]] - odds / odds.sum(1, keepdims=True))
    inner = outer @ w2.T * (hidden > 0)
    expected = flat([inner.sum(0), seen[:length].T @ inner, outer.sum(0), hidden.T @ outer])
    # Adam's first moment is a tenth of the loss's gradient, and its first step is the rate.
    assert_close(-10 * flat(after.opt_state[0].mu), expected)
    moved = (flat(after.params) - flat(before.params))[abs(expected) > 1e-3]
    np.testing.assert_allclose(moved, 0.01 * np.sign(expected[abs(expected) > 1e-3]), rtol=1e-3)
    assert 0.45 < abs(w1).max() <= 4**-0.5
    assert 0.45 < abs(b1).max() <= 4**-0.5
    assert 0.08 < abs(w2).max() <= 128**-0.5
    assert (algo.options.num_envs, algo.env_params.max_steps_in_episode) == (1, 1500)


def test_the_defaults_solve_cartpole_for_every_seed():
    def score(key):
        return default().evaluate(default().train(default().init(key), 100)[0], key).mean()

    assert min(score(jax.random.key(seed)) for seed in range(12)) >= 475


@pytest.mark.parametrize(
    ("name", "env", "least"),
    [
        ("reinforce", "FourRooms-misc", 0.9),
        ("reinforce", "DeepSea-bsuite", 0.9),
        ("reinforce", "MetaMaze-misc", 15),
        ("ppo", "DeepSea-bsuite", 0.9),
        ("a2c", "FrozenLake-misc", 0.5),
    ],
)
def test_the_defaults_learn_from_large_observations_and_rare_rewards(name, env, least):
    algo = getattr(jaxpg, name)(env)
    assert algo.train(algo.init(jax.random.key(22)), 100)[1].episode_return[-5:].mean() > least


def test_the_default_entropy_bonus_fades_away_and_a_given_one_stays():
    def pull(updates, **options):
        env = Tabular(corridor([0]))
        algo = jaxpg.reinforce(env, policy=Table((2, 2)), **options)
        first = algo.init(KEY, table([[1, 0], [0, 0]]))
        return jax.vmap(lambda n: algo.step(first.replace(updates=n))[1].grad_norm)(updates)

    updates = jnp.array([0, 50, 100, 999])
    shares = pull(updates) / pull(updates, entropy_coef=0.04)
    np.testing.assert_allclose(shares, [1, 0.5, 0, 0], atol=1e-5)
    assert not pull(updates, optimizer=optax.sgd(1.0)).any()


def test_a_trained_policy_balances_gymnasiums_own_cartpole():
    env, (state, _), steps = gymnasium.make("CartPole-v1"), trained(), 0
    for seed in range(5):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = default().act(state, jax.random.key(steps), observation)
            observation, _, *flags, _ = env.step(int(action))
            steps, ended = steps + 1, any(flags)
    assert steps / 5 >= 475


def test_metrics_count_only_steps_inside_episodes():
    state, metrics = trained()
    np.testing.assert_allclose(metrics.env_steps, 64 * metrics.episode_length)
    np.testing.assert_allclose(metrics.episode_return, metrics.episode_length)
    assert int(state.env_steps) == metrics.env_steps.sum()
    assert 15 < metrics.episode_length[0] < 30
    assert metrics.entropy[0] == pytest.approx(np.log(2), abs=1e-3)


def test_steps_equal_train_and_leave_their_input_usable():
    first = state = default().init(jax.random.PRNGKey(0))
    for _ in range(100):
        state, _ = default().step(state)
    np.testing.assert_array_equal(flat(state.params), flat(trained()[0].params))
    assert default().step(first)[0].updates == 1


def test_greedy_play_takes_the_likeliest_action():
    algo = jaxpg.reinforce(Tabular(corridor([1]).replace(reward=jnp.eye(2))), policy=Table((2, 2)))
    state = algo.init(KEY, table([[0.1, 0], [0, 0]]))
    assert algo.evaluate(state, KEY, 50, greedy=True).mean() == 1
    assert 0.3 < algo.evaluate(state, KEY, 50).mean() < 0.7
    assert algo.act(state, KEY, 0, greedy=True) == algo.distribution(state, 0).mode() == 0


@pytest.mark.parametrize(
    ("options", "length"),
    [({"horizon": 100}, 100), ({"env_params": {"max_steps_in_episode": 700}}, 700)],
)
def test_a_requested_length_is_kept(options, length):
    algo = jaxpg.reinforce("CartPole-v1", num_envs=8, **options)
    assert algo.step(algo.init(KEY, trained()[0].params))[1].episode_length == length


@pytest.mark.parametrize(
    ("baseline", "normalize"), [("leave_one_out", "batch"), ("value", "episode")]
)
def test_one_environment_and_one_step_leave_finite_parameters(baseline, normalize):
    algo = jaxpg.reinforce(
        bandit(lambda a: 1.0), num_envs=1, baseline=baseline, normalize=normalize
    )
    state, metrics = algo.step(algo.init(KEY))
    assert np.isfinite(flat(state.params)).all()
    assert not metrics.skipped


@pytest.mark.parametrize("name", ["reinforce", "ppo"])
def test_a_gradient_that_is_not_finite_changes_nothing(name):
    algo = getattr(jaxpg, name)(bandit(lambda a: a / 0.0), scale_rewards=True, hidden=(4,))
    before = algo.init(KEY)
    after, metrics = algo.step(before)
    assert metrics.skipped
    for part in ("params", "opt_state", "reward_stats"):
        np.testing.assert_array_equal(flat(getattr(after, part)), flat(getattr(before, part)))


def test_the_step_total_stays_exact_past_32_bits():
    start = 2**32 - 100
    state = trained()[0].replace(env_steps=Counter(jnp.uint32(0), jnp.uint32(start)))
    state, metrics = default().step(state)
    assert int(state.env_steps) == start + int(metrics.env_steps) > 2**32


@pytest.mark.parametrize("name", ["reinforce", "ppo"])
def test_no_key_is_used_twice(name):
    with jax.debug_key_reuse(True):
        algo = getattr(jaxpg, name)("CartPole-v1", num_envs=4, hidden=(4,), learning_rate=0)
        _, metrics = algo.train(algo.init(jax.random.key(0)), 5)
    assert len(set(metrics.grad_norm.tolist())) == 5


@pytest.mark.parametrize(("name", "env"), [("reinforce", "CartPole-v1"), ("a2c", "Acrobot-v1")])
def test_training_works_in_64_bit_mode(name, env):
    with jax.enable_x64():
        algo = getattr(jaxpg, name)(env, num_envs=4, hidden=(4,))
        _, metrics = algo.train(algo.init(jax.random.key(0)), 2)
        assert (metrics.grad_norm > 0).all()


def test_importing_changes_no_setting_and_the_core_leaves_out_the_shell():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxpg
jaxpg.reinforce, jaxpg.ppo, jaxpg.games, jaxpg.sweep
assert before.items() <= dict(jax.config.values).items()
assert not {"jaxpg.cli", "jaxpg.runs"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
