"""Action masks, and multi-discrete actions."""

import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import assert_close, choosing, flat, random_params

import jaxpg
from jaxpg import gradient, rollout
from jaxpg.bench.agreement import errors
from jaxpg.envs import Box, Discrete, from_functions
from jaxpg.presets import Preset

KEY = jax.random.key(0)
SIZES = 2, 3, 4
ACTIONS = np.array(list(itertools.product(*map(range, SIZES))))


@jax.jit
def described(logits, mask):
    choices = jaxpg.MultiCategorical(logits).masked(mask)
    draws = choices.sample(KEY, (20_000,))
    return choices.log_prob(ACTIONS), choices.entropy(), choices.mode(), draws


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.booleans())
def test_a_masked_multi_categorical_is_the_product_over_what_is_allowed(seed, is_joint):
    rng = np.random.default_rng(seed)
    logits = tuple(rng.normal(size=n).astype("f4") for n in SIZES)
    if is_joint:
        mask = allowed = rng.permutation(24).reshape(SIZES) < rng.integers(1, 25)
    else:
        mask = tuple(rng.permutation(n) <= rng.integers(n) for n in SIZES)
        allowed = np.einsum("i,j,k->ijk", *mask)
    odds = (np.einsum("i,j,k->ijk", *map(np.exp, logits)) * allowed).ravel()
    probs = odds / odds.sum()

    log_probs, entropy, mode, draws = described(logits, mask)
    np.testing.assert_allclose(np.exp(log_probs), probs, atol=1e-6)
    assert entropy == pytest.approx(-(probs[probs > 0] * np.log(probs[probs > 0])).sum(), abs=1e-5)
    assert mode.tolist() == ACTIONS[probs.argmax()].tolist()
    shares = np.bincount(np.ravel_multi_index(tuple(draws.T), SIZES), minlength=24) / len(draws)
    assert not shares[probs == 0].any()
    np.testing.assert_allclose(shares, probs, atol=0.015)


def test_masks_for_each_part_may_be_rows_or_one_vector_and_have_batch_axes():
    choices = jaxpg.MultiCategorical((jnp.zeros((5, 3)),) * 2)
    rows = np.tile([[0, 0, 1], [0, 1, 0]], (5, 1, 1))
    for mask in rows, rows.reshape(5, 6), rows[:, 0, :, None] * rows[:, 1, None]:
        assert jax.jit(lambda x: choices.masked(x).sample(KEY))(mask).tolist() == [[2, 1]] * 5


@pytest.mark.parametrize("size", [3, 12, 40])
def test_the_extremes_of_the_noise_draw_no_masked_action(size):
    choices = jaxpg.Categorical(jnp.zeros(size)).masked(np.arange(size) == 1)
    assert jax.jit(choices.from_noise)(np.float32([0, 1 - 2**-24])).tolist() == [1, 1]


def test_a_mask_that_allows_nothing_gives_the_first_action_and_no_gradient():
    def total(logits):
        single = jaxpg.Categorical(logits).masked(np.zeros(3))
        joint = jaxpg.MultiCategorical((logits, logits)).masked(np.zeros((3, 3)))
        sums = (x.log_prob(x.sample(KEY)) + x.entropy() + x.mode().sum() for x in (single, joint))
        return sum(sums)

    assert not flat(jax.jit(jax.value_and_grad(total))(jnp.arange(3.0))).any()


class Own(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return self.param("logits", nn.initializers.normal(), (3,))


def test_the_gradient_is_that_of_a_softmax_over_the_allowed_actions():
    env, policy = choosing((3,), (3,)), Own()
    params = random_params(policy, None)

    @jax.jit
    def play():
        played = rollout.episodes(env, policy, params, KEY, 50)
        return played, gradient.policy_gradient(policy, params, played, played.reward)

    played, found = jax.device_get(play())
    allowed = played.observation["action_mask"]
    counts = played.mask & allowed.any(-1)
    odds = (np.exp(flat(params)) * allowed)[counts]
    scores = np.eye(3)[played.action[counts]] - odds / odds.sum(1, keepdims=True)
    assert played.reward.min() == 0
    assert_close(flat(found), played.reward[counts] @ scores / 50)


@pytest.mark.parametrize(
    ("name", "sizes", "mask_shape", "options"),
    [
        ("reinforce", (3,), (3,), {"normalize_observations": True}),
        ("a2c", (2, 2), (2, 2), {"activation": "relu", "rollout_steps": 7}),
        ("ppo", (3, 3), (2, 3), {"epochs": 1, "rollout_steps": 4}),
    ],
)
def test_the_fast_back_ends_keep_them_and_agree(name, sizes, mask_shape, options):
    preset = Preset(choosing(sizes, mask_shape), name, options | {"hidden": 6, "num_envs": 9})
    assert max(errors(preset, ["xla", "auto"]).values()) < 1e-4


@pytest.mark.native
def test_a_joint_mask_is_learned_under_on_the_native_kernels():
    algo = jaxpg.ppo(choosing((2, 3), (2, 3)), hidden=8, normalize_observations=True)
    assert algo.backend == ("native", "the CPU, task and networks allow it")
    state, metrics = algo.train(algo.init(KEY), 30)
    assert metrics.episode_return.min() > 0
    for mask, best in ([[1, 1, 1], [1, 1, 1]], [1, 2]), ([[1, 0, 1], [1, 0, 0]], [0, 2]):
        seen = {"x": np.zeros(1), "action_mask": np.array(mask)}
        assert algo.act(state, KEY, seen, greedy=True).tolist() == best


class Seen(NamedTuple):
    x: jax.Array

    @property
    def action_mask(self):
        return self.x > 5


def showing(observation, action_space=Discrete(3)):  # noqa: B008
    return from_functions(
        lambda _: (observation, 0), lambda *_: (observation, 0, 0, 0), action_space, 2
    )


@pytest.mark.parametrize("masks", [True, False])
def test_a_computed_mask_is_read_before_normalisation_unless_turned_off(masks):
    seen = Seen(np.array([1.0, 20, 30]))
    algo = jaxpg.reinforce(
        showing(seen), policy=Own(), normalize_observations=True, mask_actions=masks
    )
    state = algo.init(KEY)
    (moments,) = state.observation_stats
    state = state.replace(observation_stats=[moments.replace(mean=seen.x)])
    assert (algo.distribution(state, seen).probs() > 0).tolist() == [not masks, True, True]


def test_a_mask_of_integers_needs_no_space_and_is_not_taken_for_pixels():
    algo = jaxpg.reinforce(showing({"action_mask": np.ones(3, np.uint8)}))
    assert algo.policy.pixels == ()


class Unmaskable(struct.PyTreeNode):
    def log_prob(self, action): ...


class Returning(nn.Module):
    output: object

    @nn.compact
    def __call__(self, observation):
        self.param("unused", nn.initializers.zeros, ())
        return self.output


def test_a_network_may_give_logits_end_to_end_in_rows_or_in_a_tuple():
    env, rows = showing(np.ones(1), (Discrete(2), Discrete(2))), jnp.eye(2)
    for output in rows.ravel(), rows, tuple(rows), jaxpg.MultiCategorical(tuple(rows)):
        algo = jaxpg.reinforce(env, policy=Returning(output), backend="reference")
        assert algo.distribution(algo.init(KEY), np.ones(1)).mode().tolist() == [0, 1]


PARTS = Discrete(2), Discrete(3)


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (showing({"action_mask": np.ones(4)}), {}, r"action_mask has the shape \(4,\)"),
        (showing({"action_mask": np.ones(4)}, PARTS), {}, r"must have \(2, 3\) as a joint mask"),
        (showing(Seen(np.ones(3))), {"policy": Returning(Unmaskable())}, r"masked\(mask\)"),
        (showing(np.ones(1), PARTS), {"policy": Own()}, "must return 5 logits"),
        (showing(np.ones(1), (Discrete(2), Box(0, 1, ()))), {}, "each part must be a Discrete"),
        (showing(np.ones(1)), {"mask_actions": True}, "mask_actions has no effect"),
    ],
)
def test_what_does_not_fit_is_named(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        jaxpg.reinforce(env, **options)
