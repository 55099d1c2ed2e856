"""Recurrent policies and critics, against answers that are worked out one episode at a time."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from probes import Probe, assert_close, assert_same_state, flat, random_like

import jaxpg
from jaxpg import RNN, Trajectory, gradient
from jaxpg.algorithms.minibatches import sequence_indices
from jaxpg.algorithms.sharding import split_batch
from jaxpg.bench.agreement import errors
from jaxpg.envs import Discrete, from_functions
from jaxpg.options import PPOOptions
from jaxpg.presets import Preset
from jaxpg.runs import replay

KEY = jax.random.key(0)
BACKENDS = ["reference", "xla", pytest.param("native", marks=pytest.mark.native)]


def shown(cue, time):
    return jnp.array([(2.0 * cue - 1) * (time == 0), time / 2])


def recall():
    """A cue is shown once. The third action earns 1 if it is the cue."""

    def reset(key):
        cue = jax.random.randint(key, (), 0, 2)
        return shown(cue, 0), (cue, 0)

    def step(key, state, action):
        cue, time = state
        return shown(cue, time + 1), (cue, time + 1), 1.0 * (time == 2) * (action == cue), time == 2

    return from_functions(reset, step, Discrete(2), 25)


def weights_of(cell, features, scale=0.5):
    shapes = jax.eval_shape(cell.init, KEY, cell.initialize_carry(KEY, (1,)), jnp.zeros(features))
    return random_like(shapes, scale=scale)


def outputs_along(cell, params, observations, carry=None):
    first = cell.initialize_carry(KEY, (1,)) if carry is None else carry
    return jax.lax.scan(partial(cell.apply, params), first, observations)[1]


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_reinforce_follows_the_exact_gradient_of_a_task_with_hidden_state(memory):
    options = {"hidden": (3,), "memory": memory, "gamma": 1.0, "optimizer": optax.sgd(1.0)}
    algo = jaxpg.reinforce(recall(), num_envs=100_000, horizon=3, **options)
    params = weights_of(algo.policy, 2, scale=1.0)

    def expected_return(params):
        def given(cue):
            logits = outputs_along(
                algo.policy, params, jnp.stack([shown(cue, t) for t in range(3)])
            )
            return jax.nn.softmax(logits[2])[cue]

        return jax.vmap(given)(jnp.arange(2)).mean()

    exact = flat(jax.jit(jax.grad(expected_return))(params))
    moved = flat(algo.step(algo.init(KEY, params))[0].params) - flat(params)
    assert np.linalg.norm(moved - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_segments_gradient_is_that_of_its_episodes_apart(backend):
    """So nothing leaks across a reset. 67 environments leave part of a tile over."""
    policy, rng, (steps, envs) = RNN(3, (10,)), np.random.default_rng(0), (7, 67)
    params, memory = weights_of(policy, 2), rng.normal(size=(envs, 10)).astype("f4")
    seen, weights = (rng.normal(size=(steps, envs, *x)).astype("f4") for x in ((2,), ()))
    action, times = rng.integers(3, size=(steps, envs)), np.arange(steps)[:, None].repeat(envs, 1)
    played = Trajectory(seen, action, weights, times >= 0, None, times == 1, times == 4)

    def of_env(params, memory, seen, action, weights):
        parts = (
            outputs_along(policy, params, seen[:2], memory),
            *(outputs_along(policy, params, x) for x in (seen[2:5], seen[5:])),
        )
        return weights @ jax.nn.log_softmax(jnp.concatenate(parts))[np.arange(steps), action]

    def mean(params):
        return jax.vmap(of_env, (None, 0, 1, 1, 1))(params, memory, seen, action, weights).mean()

    found = jax.jit(partial(gradient.policy_gradient, policy, backend=backend))
    assert_close(found(params, played, weights, memory=memory), jax.jit(jax.grad(mean))(params))
    with pytest.raises(ValueError, match=r"memory=positions\.memory"):
        found(params, played, weights)


@pytest.mark.parametrize(
    ("backend", "steps"), [("xla", 43), pytest.param("native", 40_000, marks=pytest.mark.native)]
)
def test_padding_may_hold_anything_however_long_it_is(backend, steps):
    critic, rng = RNN(1, (9,)), np.random.default_rng(0)
    params, lengths = weights_of(critic, 2), np.array([0, 1, 23, 5, 22])
    mask = np.arange(steps)[:, None] < lengths
    seen, targets = (rng.normal(size=(steps, 5, *x)).astype("f4") for x in ((2,), ()))

    def total(params):
        values = jax.vmap(partial(outputs_along, critic, params), 1, 1)(seen[:23])[..., 0]
        return -0.5 * (mask[:23] * (values - targets[:23]) ** 2).sum()

    expected = jax.jit(jax.grad(total))(params)
    seen[~mask], targets[~mask] = np.nan, np.inf
    found = jax.jit(partial(gradient.critic_gradient, critic, backend=backend))
    assert_close(found(params, seen, targets, mask), expected)


class Adding:
    """A critic whose value is its weight times the sum of all that it has seen."""

    def init(self, key, observation):
        return jnp.float32(1)

    def initial_memory(self):
        return jnp.float32(0)

    def predict(self, params, memory, observation):
        return jaxpg.Prediction(memory + observation, value=params * (memory + observation))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_time_limit_bootstraps_with_the_memory_of_the_episode_that_ended(backend):
    env = Probe(lambda key: jnp.float32(1), lambda key, x, action: (2 * x, 0.0, False), limit=3)
    options = {"gamma": 0.5, "gae_lambda": 0.0, "optimizer": optax.sgd(0.0), "hidden": ()}
    algo = jaxpg.a2c(env, critic=Adding(), num_envs=1, rollout_steps=2, backend=backend, **options)
    # Values are 1, 3, 7 and then 15 at the limit, so the errors are all 0.5, across updates too.
    state, metrics = algo.train(algo.init(KEY), 4)
    np.testing.assert_allclose(metrics.value_loss, 0.5**2 / 2)
    np.testing.assert_array_equal(state.actors.critic_memory, [3])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reinforce", {"memory": "gru", "baseline": "value"}),
        ("a2c", {"memory": "lstm", "rollout_steps": 5, "critic_learning_rate": 0.02}),
        ("ppo", {"memory": "gru", "rollout_steps": 5, "shared_trunk": True}),
    ],
)
def test_memory_is_learned_saved_and_used_in_play(name, options, tmp_path):
    algo = getattr(jaxpg, name)(recall(), hidden=(8,), learning_rate=0.02, **options)
    state, _ = algo.train(algo.init(KEY), 150)
    assert algo.evaluate(state, KEY, 500).mean() > 0.97
    for cue in 0, 1:
        memory = algo.initial_memory()
        for time in range(3):
            action, memory = algo.act(state, KEY, shown(cue, time), greedy=True, memory=memory)
        assert action == cue
    if name == "a2c":
        jaxpg.save(tmp_path, algo, state)
        assert_same_state(jaxpg.load(tmp_path, env=recall())[1], state)
        assert all(x[-1].reward == 1 for x in replay.episodes(algo, state, KEY, 8, 9, greedy=True))


def test_ppo_retraces_what_it_played_across_updates_and_devices():
    options = {"memory": "gru", "hidden": (6,), "num_envs": 8, "rollout_steps": 5, "epochs": 2}
    mesh = jax.make_mesh((2,), ("envs",), devices=jax.devices()[:2])
    algo = jaxpg.ppo(recall(), learning_rate=0, clip=1e-4, mesh=mesh, **options)
    _, metrics = algo.train(algo.init(KEY, weights_of(algo.policy, 2, scale=2.0)), 3)
    np.testing.assert_array_equal(metrics.clip_fraction, 0)


def test_minibatches_hold_each_sequence_once_on_any_number_of_devices():
    options = PPOOptions(None, num_envs=24, minibatches=3, epochs=5)
    whole = np.array(sequence_indices(options, split_batch(None, 24), KEY))
    np.testing.assert_array_equal(np.sort(whole.reshape(5, -1)), np.tile(np.arange(24), (5, 1)))
    assert len({tuple(x) for x in whole.reshape(15, -1)}) == 15
    quarter = split_batch(None, 24)._replace(axis_name="device", devices=4, local_envs=6)
    parts = jax.vmap(lambda i: 6 * i + sequence_indices(options, quarter, KEY), axis_name="device")
    np.testing.assert_array_equal(np.concatenate(parts(jnp.arange(4)), -1), whole)


@pytest.mark.native
def test_the_native_kernels_give_the_references_update():
    options = {"memory": "gru", "hidden": (5, 9), "num_envs": 38, "minibatches": 2, "epochs": 1}
    preset = Preset("Pendulum-v1", "ppo", options | {"env_params": {"max_steps_in_episode": 13}})
    assert errors(preset, ["native"])["native"] < 1e-4


class Wrapping(nn.Module):
    def setup(self):
        self.cell, self.logits, self.value = nn.OptimizedLSTMCell(4), nn.Dense(2), nn.Dense(1)

    def initialize_carry(self, rng, input_shape):
        return self.cell.initialize_carry(rng, input_shape)

    def __call__(self, carry, observation):
        carry, x = self.cell(carry, observation)
        return carry, (self.logits(x), self.value(x))


def test_a_users_own_cells_train():
    options = {"num_envs": 32, "rollout_steps": 6, "learning_rate": 0.03}
    for policy, more in (Wrapping(), {}), (nnx.GRUCell(2, 2, rngs=nnx.Rngs(0)), {"hidden": ()}):
        algo = jaxpg.a2c(recall(), policy=policy, **options | more)
        assert algo.train(algo.init(KEY), 200)[1].episode_return[-20:].mean() > 0.7


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_activations_are_held_for_one_tile_of_environments(backend):
    options = {"memory": "gru", "hidden": (64,), "shared_trunk": True, "backend": backend}
    algo = jaxpg.a2c(recall(), num_envs=8192, rollout_steps=64, **options)
    needs = algo.step.lower(jax.eval_shape(algo.init, KEY)).compile().memory_analysis()
    assert needs.temp_size_in_bytes < 8192 * 64 * 64 * 4  # one activation of the whole batch


def test_the_memory_keeps_its_type_with_64_bit_observations():
    with jax.enable_x64():
        algo = jaxpg.a2c("MountainCarContinuous-v0", memory="lstm", hidden=(3,))
        state = jax.eval_shape(algo.init, KEY)
        assert jax.eval_shape(algo.step, state)[0].actors == state.actors


class Growing(nn.GRUCell):
    def __call__(self, carry, observation):
        return jnp.append(carry, 0), observation


def test_mistakes_with_memory_are_named():
    algo = jaxpg.a2c(recall(), memory="GRU", hidden=(4,), backend="reference")
    state, seen = jax.eval_shape(algo.init, KEY), jnp.zeros(2)
    mistakes = {
        "algo.initial_memory": lambda: jax.eval_shape(algo.act, state, KEY, seen),
        "memory must have the shapes": lambda: jax.eval_shape(
            partial(algo.distribution, memory=seen), state, seen
        ),
        "needs a hidden layer": lambda: jaxpg.a2c(recall(), memory="gru", hidden=()),
        "whole sequences": lambda: jaxpg.ppo(recall(), memory="gru", num_envs=6, backend="xla"),
        r"starts as float32\[2\]": lambda: jaxpg.a2c(recall(), policy=Growing(2)),
        "memory has no effect": lambda: jaxpg.reinforce(recall(), policy=nn.Dense(2), memory="gru"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_the_same_loop_serves_a_policy_without_memory():
    algo = jaxpg.reinforce(recall(), hidden=(), backend="reference")
    state, seen = algo.init(KEY), jnp.ones(2)
    assert algo.act(state, KEY, seen, memory=algo.initial_memory()) == (
        algo.act(state, KEY, seen),
        (),
    )
