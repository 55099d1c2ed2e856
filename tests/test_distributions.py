import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jaxpg import Categorical, Gaussian

SEEDS = st.integers(0, 2**32 - 1)
# Few actions, more, and many each have their own way to sample.
SIZES = [3, 11, 100]


@jax.jit
def describe(distribution, action):
    return distribution.log_prob(action), distribution.entropy(), distribution.mode()


@given(seed=SEEDS, size=st.sampled_from([1, 3, 11]), scale=st.sampled_from([0.1, 3, 1e4]))
def test_categorical_agrees_with_scipy(seed, size, scale):
    rng = np.random.default_rng(seed)
    logits, action = rng.normal(0, scale, (5, size)).astype("f4"), rng.integers(size, size=5)
    log_prob, entropy, mode = describe(Categorical(logits), action)
    expected = special.log_softmax(logits.astype(float), axis=1)
    np.testing.assert_allclose(log_prob, expected[np.arange(5), action], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(entropy, stats.entropy(np.exp(expected), axis=1), atol=1e-5)
    np.testing.assert_array_equal(mode, logits.argmax(1))


@given(seed=SEEDS, size=st.sampled_from([1, 11]))
def test_gaussian_agrees_with_scipy(seed, size):
    mean, action, log_std = np.random.default_rng(seed).normal(size=(3, 5, size)).astype("f4")
    log_prob, entropy, mode = describe(Gaussian(mean, log_std[0]), action)
    expected = stats.norm(mean, np.exp(log_std[0]))
    np.testing.assert_allclose(log_prob, expected.logpdf(action).sum(1), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(entropy, expected.entropy().sum(1), rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(mode, mean)


@pytest.mark.parametrize("size", SIZES)
def test_draws_follow_the_probabilities_and_avoid_ruled_out_actions(size):
    logits = np.random.default_rng(0).normal(size=size).astype("f4")
    ruled_out = [-1] if size == 3 else [0, 4, -1]
    logits[ruled_out] = -np.inf

    @jax.jit
    def draw(choices):
        extremes = choices.from_noise(np.array([0, 1 - 2**-23], "f4"))
        return choices.sample(jax.random.key(0), (50_000,)), extremes, choices.probs()

    draws, extremes, probs = draw(Categorical(logits))
    counts, expected = np.bincount(draws, minlength=size), special.softmax(logits.astype(float))
    np.testing.assert_allclose(probs, expected, atol=1e-6)
    assert not counts[ruled_out].any()
    assert np.isfinite(logits[np.asarray(extremes)]).all()
    assert stats.chisquare(counts[expected > 0], 50_000 * expected[expected > 0]).pvalue > 1e-3


def test_gaussian_draws_have_the_right_moments_and_are_independent():
    choices = Gaussian(np.array([1.0, -2.0]), np.log([0.5, 3.0]))
    draws = np.asarray(jax.jit(lambda: choices.sample(jax.random.key(0), (50_000,)))())
    np.testing.assert_allclose(draws.mean(0), [1, -2], atol=0.05)
    np.testing.assert_allclose(np.cov(draws.T), [[0.25, 0], [0, 9]], rtol=0.03, atol=0.03)


def test_entropy_at_probability_zero_is_finite_and_so_is_its_gradient():
    of_logits = jax.value_and_grad(lambda logits: Categorical(logits).entropy())
    entropy, slope = jax.jit(of_logits)(np.array([0, 0, -np.inf]))
    assert entropy == pytest.approx(np.log(2))
    np.testing.assert_allclose(slope, 0, atol=1e-7)


def test_one_dimensional_actions_without_their_axis_are_refused():
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        Gaussian(np.zeros((5, 1)), np.zeros(1)).log_prob(np.zeros(5))
