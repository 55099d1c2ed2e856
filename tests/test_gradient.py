"""The third stage. Every fast path must equal plain autodiff over the whole batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from probes import Table, assert_close, random_params, table

from jaxpg import MLP, Categorical, Gaussian, Trajectory, gradient, objectives, returns

# Primes, and more of each than one tile holds.
STEPS, ENVS = 47, 263


class Gated(nn.Module):
    """Thin first and last layers, around operations that the built-in network lacks."""

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(nn.gelu(nn.Dense(13)(x)) * nn.Dense(13, use_bias=False)(x))
        return Gaussian(nn.Dense(2)(x), 0.1 * nn.Dense(2)(x))


def batch(policy, params, features):
    """Episodes of all lengths, as `params` could have played them, with poisoned padding."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.geometric(0.08, ENVS), STEPS)
    mask = np.arange(STEPS)[:, None] < lengths
    observation = rng.normal(size=(STEPS, ENVS, features)).astype("f4")
    weights = rng.normal(0.3, 1, mask.shape).astype("f4")
    played = jax.jit(jax.vmap(jax.vmap(lambda x: policy.apply(params, x))))(observation)
    if isinstance(played, Gaussian):
        action = rng.normal(size=played.mean.shape).astype("f4")
    else:
        action, played = rng.integers(played.shape[-1], size=mask.shape), Categorical(played)
    observation[~mask], weights[~mask] = np.nan, np.inf
    return Trajectory(observation, action, weights, mask, played), weights


def plain_gradient(policy, params, trajectory, weights, entropy_coef):
    inside = trajectory.mask

    def of_step(params, observation, action, weight):
        output = policy.apply(params, observation)
        if isinstance(output, Gaussian):
            log_prob = norm.logpdf(action, output.mean, jnp.exp(output.log_std)).sum()
            return weight * log_prob + entropy_coef * output.log_std.sum()
        log_probs = jax.nn.log_softmax(output)
        return weight * log_probs[action] - entropy_coef * jnp.exp(log_probs) @ log_probs

    def total(params, *steps):
        return jax.vmap(of_step, (None, 0, 0, 0))(params, *steps).sum() / ENVS

    steps = trajectory.observation[inside], trajectory.action[inside], weights[inside]
    return jax.jit(jax.grad(total))(params, *steps)


@pytest.mark.parametrize(
    ("policy", "features", "on_policy", "entropy_coef"),
    [
        pytest.param(MLP(2, (128,)), 4, True, 0.0, id="closed form, two actions"),
        pytest.param(MLP(3, (37,)), 6, True, 0.3, id="closed form, three actions"),
        pytest.param(MLP(2, (19,), initial_std=1.0), 3, True, 0.3, id="closed form, Gaussian"),
        pytest.param(MLP(1, (19,), initial_std=1.0), 1, False, 0.0, id="one dimension"),
        pytest.param(MLP(3, (17, 9), "tanh"), 5, True, 0.3, id="two layers"),
        pytest.param(MLP(11, (7,)), 23, True, 0.3, id="no thin layer"),
        pytest.param(Gated(), 3, True, 0.3, id="own module"),
    ],
)
def test_the_policy_gradient_equals_plain_autodiff(policy, features, on_policy, entropy_coef):
    params = random_params(policy, np.zeros(features, "f4"))
    trajectory, weights = batch(policy, params, features)
    options = {"entropy_coef": entropy_coef, "on_policy": on_policy}
    fast = jax.jit(lambda *args: gradient.policy_gradient(policy, *args, **options))
    expected = plain_gradient(policy, params, trajectory, weights, entropy_coef)
    assert_close(fast(params, trajectory, weights), expected)


def test_recorded_distributions_are_not_trusted_unless_on_policy_is_promised():
    policy = MLP(2, (9,))
    old, new = (random_params(policy, np.zeros(4, "f4"), seed) for seed in (0, 1))
    trajectory, weights = batch(policy, old, 4)
    found = jax.jit(lambda *args: gradient.policy_gradient(policy, *args))(new, trajectory, weights)
    assert_close(found, plain_gradient(policy, new, trajectory, weights, 0.0))


@pytest.mark.parametrize("masked", [True, False])
def test_the_critic_gradient_equals_plain_autodiff_for_outputs_of_shape_one(masked):
    critic, rng = MLP(1, (11,), "tanh"), np.random.default_rng(0)
    params = random_params(critic, np.zeros(3, "f4"))
    seen, targets = rng.normal(size=(STEPS, ENVS, 3)), rng.normal(size=(STEPS, ENVS))
    # A mask with holes, unlike those of whole episodes.
    mask = rng.random(targets.shape) < (0.5 if masked else 1)
    seen[~mask] = targets[~mask] = np.nan

    def plain(params):
        values = jax.vmap(critic.apply, (None, 0))(params, seen[mask])[:, 0]
        return -0.5 * ((values - targets[mask]) ** 2).sum()

    fast = jax.jit(lambda *args: gradient.critic_gradient(critic, *args))
    found = fast(params, seen, targets, mask if masked else None)
    assert_close(found, jax.jit(jax.grad(plain))(params))


def test_an_action_gets_no_credit_for_rewards_that_came_before_it():
    @jax.jit
    def ascent(played):
        to_go = returns.to_go(played.reward, played.mask, 1.0)
        weights = returns.weights(to_go, played.mask, baseline="none")
        return gradient.policy_gradient(Table((2, 2)), table(np.zeros((2, 2))), played, weights)

    states, rewards = np.array([[0], [1]]), np.array([[1.0], [0.0]])
    found = ascent(Trajectory(states, 0 * states, rewards, np.ones((2, 1), bool)))
    np.testing.assert_array_equal(found["params"]["table"], [[0.5, -0.5], [0, 0]])


def test_weights_of_another_shape_are_refused():
    zeros = np.zeros((3, 2), int)
    played = Trajectory(zeros, zeros, zeros, zeros == 0)
    with pytest.raises(ValueError, match=r"weights have shape \(3, 2, 1\)"):
        gradient.policy_gradient(Table((2, 2)), table(zeros[:2]), played, zeros[..., None])


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "moves"),
    [
        (1.1, 2.0, 2.2, True),
        (1.5, 2.0, 2.4, False),
        (0.5, 2.0, 1.0, True),
        (1.5, -2.0, -3.0, True),
        (0.5, -2.0, -1.6, False),
    ],
)
def test_the_clipped_objective_stops_rewarding_a_ratio_that_has_moved_enough(
    ratio, advantage, value, moves
):
    def objective(logits):
        old = np.log(0.5 / ratio)
        return objectives.clipped_objective(Categorical(logits), 0, advantage, old, 0.2)

    found, slope = jax.jit(jax.value_and_grad(objective))(np.zeros(2))
    assert found == pytest.approx(value)
    np.testing.assert_allclose(slope, moves * value * np.array([0.5, -0.5]), rtol=1e-5)
