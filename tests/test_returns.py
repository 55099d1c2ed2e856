"""The second stage, against worked numbers and plain loops."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpg import returns

SEEDS, FRACTIONS = st.integers(0, 2**32 - 1), st.floats(0, 1, width=32)
STEPS, ENVS = 7, 5

to_go, advantages = jax.jit(returns.to_go), jax.jit(returns.advantages)
weights = jax.jit(returns.weights, static_argnames=("returns", "baseline", "normalize"))
standardize = jax.jit(returns.standardize)


def ragged(seed):
    """Random numbers in episodes of random lengths, with NaN in the padding."""
    rng = np.random.default_rng(seed)
    mask = np.arange(STEPS)[:, None] < rng.integers(1, STEPS + 1, ENVS)
    return np.where(mask, rng.normal(size=mask.shape), np.nan).astype("f4"), mask


def column(*values):
    return np.array(values)[:, None]


@given(seed=SEEDS, gamma=FRACTIONS)
def test_reward_to_go_is_the_discounted_sum_of_the_rest_of_the_episode(seed, gamma):
    reward, mask = ragged(seed)
    expected = np.zeros(mask.shape)
    for t, env in np.argwhere(mask):
        expected[t, env] = sum(
            r * gamma**k for k, r in enumerate(reward[t : mask[:, env].sum(), env])
        )
    np.testing.assert_allclose(to_go(reward, mask, gamma), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["to_go", "trajectory"])
@given(seed=SEEDS)
def test_leave_one_out_subtracts_the_other_running_episodes(kind, seed):
    values, mask = ragged(seed)
    expected = np.zeros(mask.shape)
    for t, env in np.argwhere(mask):
        row = values[0 if kind == "trajectory" else t]
        others = [row[other] for other in range(ENVS) if other != env and mask[t, other]]
        expected[t, env] = row[env] - (np.mean(others) if others else 0)
    np.testing.assert_allclose(weights(values, mask, returns=kind), expected, atol=1e-5)


@given(seed=SEEDS)
def test_a_critic_is_only_subtracted(seed):
    values, mask = ragged(seed)
    found = weights(values, mask, baseline="value", values=values / 4)
    np.testing.assert_allclose(found, np.where(mask, 0.75 * values, 0), atol=1e-6)


@pytest.mark.parametrize("over", ["batch", "episode"])
@given(seed=SEEDS)
def test_normalisation_uses_the_sample_deviation_of_steps_inside_episodes(over, seed):
    values, mask = ragged(seed)
    groups = [mask] if over == "batch" else [mask & (np.arange(ENVS) == e) for e in range(ENVS)]
    expected = np.zeros(mask.shape)
    for group in groups:
        if len(inside := values[group].astype(float)) > 1:
            expected[group] = (inside - inside.mean()) / (inside.std(ddof=1) + 1e-8)
    found = weights(values, mask, baseline="none", normalize=over)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_default_weights_tell_a_good_episode_from_a_bad_one():
    found = weights(np.array([[50.0, -50.0]]), np.ones((1, 2), bool))
    np.testing.assert_array_equal(found, [[100, -100]])


@pytest.mark.parametrize("normalize", ["none", "batch", "episode"])
@pytest.mark.parametrize("baseline", ["leave_one_out", "value", "none"])
def test_a_single_sample_has_a_finite_weight(baseline, normalize):
    values = column(0.0) if baseline == "value" else None
    found = weights(
        column(3.0), column(True), baseline=baseline, normalize=normalize, values=values
    )
    assert found[0, 0] == (3 if normalize == "none" else 0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.7] * 37, [0] * 37), ([0.7] * 500, [0] * 500), ([1000.0, 1001.0, 1002.0], [-1, 0, 1])],
)
def test_standardising_does_not_blow_up_rounding(values, expected):
    found = standardize(column(*values), np.ones((len(values), 1), bool))
    np.testing.assert_allclose(found, column(*expected), rtol=1e-6)


@given(seed=SEEDS, gamma=FRACTIONS, gae_lambda=FRACTIONS)
def test_advantages_are_discounted_sums_of_errors_up_to_an_end(seed, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, values, following = rng.normal(size=(3, STEPS, ENVS)).astype("f4")
    terminated, truncated = rng.random((2, STEPS, ENVS)) < 0.2
    errors = reward + gamma * following * ~terminated - values
    expected = np.zeros((STEPS, ENVS))
    for start, env in np.ndindex(STEPS, ENVS):
        for t in range(start, STEPS):
            expected[start, env] += (gamma * gae_lambda) ** (t - start) * errors[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
    found = advantages(reward, values, following, terminated, truncated, gamma, gae_lambda)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_returns_do_not_run_across_a_reset():
    zeros, ends = column(0.0, 0.0, 0.0), column(False, True, False)
    found = advantages(column(1.0, 1.0, 100.0), zeros, zeros, ends, np.zeros_like(ends), 1.0, 1.0)
    np.testing.assert_array_equal(found, column(2, 1, 100))


def test_an_unfinished_rollout_is_bootstrapped():
    ones, never = column(1.0, 1.0), column(False, False)
    found = advantages(ones, 0 * ones, column(0.0, 8.0), never, never, 0.5, 1.0)
    np.testing.assert_array_equal(found, column(3.5, 5))


def test_shapes_that_would_broadcast_are_refused():
    values, mask = ragged(0)
    with pytest.raises(ValueError, match=r"'values': \(7, 5, 1\)"):
        returns.weights(values, mask, baseline="value", values=values[..., None])
    with pytest.raises(ValueError, match=r"'reward': \(7,\)"):
        returns.to_go(values[:, 0], mask, 0.9)


def test_values_are_never_ignored():
    values, mask = ragged(0)
    with pytest.raises(ValueError, match="together"):
        returns.weights(values, mask, values=values)
