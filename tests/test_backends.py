"""Every back end gives what the reference gives, and the reference is plain JAX."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax import wrappers
from gymnax.environments import spaces
from probes import Probe, assert_close, bandit, flat, random_params

import jaxpg
from jaxpg import backends, gradient, rollout
from jaxpg.backends import choice
from jaxpg.backends.xla import restarts, tuning

KEY = jax.random.key(0)
ALGORITHMS = "reinforce", "a2c", "ppo"
# Sizes at which a small batch already has several groups and tiles, with ragged ends.
TINY = tuning.CPU._replace(lanes=3, tile=41, shallow_tile=43)

ACTIONS = [*map(spaces.Discrete, (2, 3, 11)), spaces.Box(-1, 2, (1,)), spaces.Box(-9, 9, (2, 2))]
SHARED_OPTIONS = {
    "num_envs": range(1, 14),
    "hidden": [(5,), (17,), (9, 4)],
    "activation": ["relu", "relu", "tanh"],
    "normalize_observations": [False, True],
    "scale_rewards": [False, True],
    "entropy_coef": [0.0, 0.1],
}
OWN_OPTIONS = {
    "reinforce": {"baseline": ["leave_one_out", "value", "none"], "gamma": [0.9, 1]},
    "a2c": {"rollout_steps": range(1, 26), "gae_lambda": [0.9, 1]},
    "ppo": {"rollout_steps": range(2, 26, 2), "minibatches": [1, 2], "epochs": [1, 2]},
}


def wandering(actions, kind, limit):
    """Observations, rewards and ends are all random, and rewards depend on the action."""

    def observe(key):
        numbers, label = jax.random.normal(key, (3,)), jax.random.randint(key, (), 0, 4)
        return {"vector": numbers, "label": label, "pytree": {"a": numbers, "b": label}}[kind]

    def move(key, seen, action):
        key, end_key = jax.random.split(key)
        reward = jnp.cos(jnp.sum(action) + sum(x.sum() for x in jax.tree.leaves(seen)))
        return observe(key), reward, jax.random.bernoulli(end_key, 0.1)

    box, labels = spaces.Box(-9, 9, (3,)), spaces.Discrete(4)
    space = {"vector": box, "label": labels, "pytree": spaces.Dict({"a": box, "b": labels})}[kind]
    return Probe(observe, move, limit, actions, space)


def outcome(name, env, **options):
    """How two updates move each network, their metrics, and some returns after them."""
    algo = getattr(jaxpg, name)(env, optimizer=optax.sgd(0.02), weight_init="uniform", **options)

    def run():
        before = algo.init(KEY)
        after, metrics = algo.train(before, 2)
        weights = [(x.params, x.critic_params) for x in (after, before)]
        return jax.tree.map(jnp.subtract, *weights), metrics, algo.evaluate(after, KEY, 7)

    moves, metrics, returns = jax.jit(run)()
    return [flat(x) for x in moves if x is not None], metrics, returns


def assert_same_outcome(found, expected):
    assert_close(found[0], expected[0], 1e-3)
    close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)
    jax.tree.map(close, found[1:], expected[1:])


@pytest.mark.parametrize("seed", range(5))
def test_both_give_what_the_reference_gives_for_any_algorithm_space_and_size(seed):
    name, pick = ALGORITHMS[seed % 3], random.Random(seed).choice
    kind = pick(["vector", "label", "pytree"])
    env = wandering(ACTIONS[seed % len(ACTIONS)], kind, limit=pick(range(1, 48)))
    options = {key: pick(values) for key, values in (SHARED_OPTIONS | OWN_OPTIONS[name]).items()}
    options["normalize_observations"] &= kind != "label"
    with mock.patch.object(choice, "CPU", tuning.ACCELERATOR if seed % 4 == 3 else TINY):
        found = outcome(name, env, backend="xla", **options)
    expected = outcome(name, env, backend="reference", **options)
    assert_same_outcome(found, expected)
    assert_same_outcome(outcome(name, env, **options), expected)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("reinforce", tuning.CPU), ("reinforce", tuning.ACCELERATOR), ("a2c", tuning.CPU)],
)
def test_the_closed_form_on_real_physics_gives_what_the_reference_gives(name, sizes):
    env = "CartPole-v1"
    if name == "a2c":
        env = wrappers.LogWrapper(jaxpg.reinforce(env).env)
    options = {"hidden": (7,), "activation": "relu", "num_envs": 5}
    with mock.patch.object(choice, "CPU", sizes):
        found = outcome(name, env, backend="xla", **options)
    assert_same_outcome(found, outcome(name, env, backend="reference", **options))


def test_costly_resets_are_computed_for_those_that_ended_also_in_a_population():
    def reset(key, scale):
        return scale * jax.random.normal(key, (3, 200)).max(1)

    def play(backend, scale):
        def move(key, seen, action):
            return seen + action, 0.0, jax.random.bernoulli(key, 0.05 * scale)

        env, policy = Probe(partial(reset, scale=scale), move, 6), nn.Dense(2)
        start, params = rollout.start(env, KEY, 150), policy.init(KEY, jnp.zeros(3))
        return rollout.segment(env, policy, params, KEY, start, 8, backend=backend)[1].observation

    def population(backend):
        return jax.vmap(partial(play, backend))(jnp.array([0.0, 1.0, 9.0]))

    spy = mock.patch.object(restarts, "_for_those_ended", wraps=restarts._for_those_ended)
    with spy as lazy, mock.patch.object(choice, "CPU", tuning.CPU._replace(lanes=450)):
        assert_close(*jax.jit(lambda: (population("xla"), population("reference")))())
    assert lazy.called


def test_an_accelerators_ppo_gives_the_references_update_and_meta_gradient():
    def outcome(backend, gamma):
        sizes = {
            "num_envs": 256,
            "rollout_steps": 3,
            "epochs": 1,
            "minibatches": 3,
            "hidden": (9, 9),
        }
        algo = jaxpg.ppo("Pendulum-v1", gamma=gamma, backend=backend, **sizes)
        state, metrics = algo.step(algo.init(KEY))
        learned = state.params, state.opt_state, state.critic_opt_state
        return state.params["params"]["Dense_1"]["kernel"].var(), (
            learned,
            metrics.diagnostics,
            metrics.grad_norm,
        )

    def both(backend):
        return jax.jit(jax.value_and_grad(partial(outcome, backend), has_aux=True))(0.9)

    with mock.patch.object(choice, "CPU", tuning.ACCELERATOR):
        found = both("xla")
    assert_close(found, both("reference"), 2e-3)


@pytest.mark.parametrize(("asked", "used"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_ppo_multiplies_in_full_precision_unless_it_is_told_otherwise(asked, used):
    with mock.patch.object(choice, "CPU", tuning.ACCELERATOR), jax.default_matmul_precision(asked):
        algo = jaxpg.ppo("CartPole-v1", backend="xla")
        text = algo.step.lower(jax.eval_shape(algo.init, KEY)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all(f"precision = [{used}, {used}]" in line for line in products)


def test_the_reference_draws_the_same_episodes():
    policy = jaxpg.MLP(2, (5,))
    params = random_params(policy, np.zeros(4, "f4"))

    def play(backend):
        played = rollout.episodes(
            "CartPole-v1", policy, params, KEY, 300, horizon=47, backend=backend
        )
        return played.replace(distribution=played.distribution.probs())

    found, expected = jax.jit(lambda: (play("xla"), play("reference")))()
    np.testing.assert_array_equal(found.action, expected.action)
    assert_close(found, expected)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_reference_rewrites_nothing_and_only_native_calls_kernels(name):
    def programs(backend):
        algo = getattr(jaxpg, name)("CartPole-v1", backend=backend, scale_rewards=True)
        state = jax.eval_shape(algo.init, KEY)
        traced = jax.jit(lambda x: (algo.step(x), algo.evaluate(x, KEY))).trace(state)
        return algo.backend, str(traced.jaxpr) + traced.lower().as_text()

    (chosen, plain), (_, fast) = programs("reference"), programs("xla")
    assert chosen == ("reference", "it was asked for")
    assert ("custom_vmap" in plain, "custom_vmap" in fast) == (False, True)
    assert "jaxpg_native" not in plain + fast


def test_the_reference_composes_with_vmap_grad_and_a_mesh_as_the_others_do():
    def slopes(backend):
        def preference(rate, key):
            env, mesh = bandit(lambda action: 1.0 * action, limit=2), jax.make_mesh((2,), ("x",))
            algo = jaxpg.reinforce(
                env, hidden=(5,), optimizer=optax.sgd(rate), mesh=mesh, backend=backend
            )
            state, _ = algo.train(algo.init(key), 2)
            return state.params["params"]["Dense_1"]["bias"][1] + algo.evaluate(state, key, 5).sum()

        members = jnp.array([0.1, 0.2]), jax.random.split(KEY)
        return jax.jit(jax.vmap(jax.value_and_grad(preference)))(*members)

    expected = slopes("reference")
    assert_close(slopes("xla"), expected)
    assert_close(slopes("auto"), expected)


@pytest.mark.parametrize("backend", ["reference", "xla", "auto"])
@pytest.mark.parametrize(("inside", "expected"), [([1, 0, 1], (5.0, 2)), ([0, 0, 0], (0.0, 0))])
def test_padding_reaches_neither_the_gradient_nor_the_extras(backend, inside, expected):
    mask = np.array([inside], bool)
    samples = np.where(mask, np.float32([[4, 1, 9]]), np.nan)

    def function(weight, x):
        return weight * jnp.sqrt(x), x > 0

    found = gradient.summed_gradient(function, 1.0, samples, mask, has_aux=True, backend=backend)
    assert found == expected


@pytest.mark.parametrize(
    ("kind", "capability"), [("NVIDIA T4", "7.5"), ("AMD Instinct", "gfx942"), ("TPU v5", "")]
)
def test_the_meshs_devices_decide_and_not_the_default_one(kind, capability):
    card = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    with pytest.raises(ValueError, match=kind):
        backends.choose("fused", SimpleNamespace(local_devices=[card]))
    workload = backends.Workload(None, None, None, 8, whole_episodes=True, on_policy=True)
    on_card, (name, reason) = backends.choose(
        "auto", SimpleNamespace(local_devices=[card]), workload
    )
    assert (name, on_card.envs_at_once) == ("xla", tuning.ACCELERATOR.lanes)
    assert kind in reason
    with jax.default_device("cpu"):
        assert backends.resolve("auto").envs_at_once == tuning.CPU.lanes


def test_self_play_has_the_same_off_switch():
    def train(backend):
        algo = jaxpg.games.self_play([[2, -1, 0], [-1, 1, 3]], backend=backend)
        return jax.jit(lambda: algo.train(algo.init(KEY), 50)[1])

    assert "jaxpg" not in train("reference").lower().as_text()
    assert_close(train("reference")(), train("auto")())
    with mock.patch.object(choice, "CPU", tuning.ACCELERATOR):
        assert_close(train("reference")(), train("xla")())
