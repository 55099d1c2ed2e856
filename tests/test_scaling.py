"""Populations and meshes give what single runs give."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from probes import assert_close, bandit

import jaxpg

KEY = jax.random.key(0)
OPTIONS = {
    "reinforce": {"normalize": "batch", "horizon": 45},
    "a2c": {"rollout_steps": 30, "normalize_advantages": True},
    "ppo": {"rollout_steps": 30, "epochs": 2, "minibatches": 3},
}


def outcome(name, key, rate=0.01, **options):
    options = {"num_envs": 12, "hidden": (7,), "optimizer": optax.sgd(rate)} | options
    algo = getattr(jaxpg, name)("CartPole-v1", **OPTIONS[name] | options)
    state, metrics = algo.train(algo.init(key), 2)
    near_one = jax.tree.map(jnp.exp, metrics.diagnostics)  # a KL of 1e-8 is mostly rounding
    numbers = (
        state.params,
        state.observation_stats,
        metrics._replace(skipped=None, diagnostics=near_one),
    )
    return numbers, algo.evaluate(state, key, 5)


@pytest.mark.parametrize("name", ["reinforce", "ppo"])
def test_a_population_gives_what_its_members_give_alone(name):
    def member(key, rate, gamma, entropy_coef, gravity):
        options = {"gamma": gamma, "entropy_coef": entropy_coef, "env_params": {"gravity": gravity}}
        return outcome(name, key, rate, **options)

    # More members than play at once, and not a multiple of those.
    ranges = (0.001, 0.02), (0.8, 1), (0, 0.1), (5, 15)
    inputs = jax.random.split(KEY, 23), *(jnp.linspace(*ends, 23) for ends in ranges)
    together, alone = jax.jit(jax.vmap(member))(*inputs), jax.jit(member)
    for i in (0, 11, 22):
        assert_close(
            jax.tree.map(lambda x, i=i: x[i], together), alone(*(x[i] for x in inputs)), 1e-3
        )


@pytest.mark.parametrize(
    ("name", "shape", "axis_type"),
    [
        ("reinforce", (4,), AxisType.Explicit),
        ("a2c", (2, 2), AxisType.Auto),
        ("ppo", (2,), AxisType.Explicit),
    ],
)
def test_a_mesh_gives_what_one_device_gives(name, shape, axis_type):
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (axis_type,) * len(shape))
    options = {"normalize_observations": True, "scale_rewards": True}
    assert_close(outcome(name, KEY, mesh=mesh, **options), outcome(name, KEY, **options), 1e-3)


def test_only_the_gradient_and_statistics_per_step_cross_devices():
    def numbers_sent(num_envs):
        algo = jaxpg.reinforce("CartPole-v1", num_envs=num_envs, mesh=jax.make_mesh((2,), ("x",)))
        text = algo.step.lower(jax.eval_shape(algo.init, KEY)).compile().as_text()
        assert not re.search(r"all-gather|all-to-all|collective-permute", text)
        results = " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text))
        return sum(np.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", results))

    parameters, horizon = 898, 500
    assert parameters < numbers_sent(2048) <= parameters + 3 * horizon + 5


def test_the_program_does_not_grow_with_members_or_updates():
    algo = jaxpg.reinforce("CartPole-v1", num_envs=16)

    def lines(members, updates):
        train = jax.jit(jax.vmap(lambda key: algo.train(algo.init(key), updates)))
        return train.lower(jax.random.split(KEY, members)).as_text().count("\n")

    assert lines(2560, 1000) == lines(256, 10)


def test_memory_holds_trajectories_and_no_activations():
    algo = jaxpg.reinforce("CartPole-v1", num_envs=65_536)
    compiled = algo.step.lower(jax.eval_shape(algo.init, KEY)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2.4e9


# Few steps, so that no drawn action differs between the two sides of the difference.
@pytest.mark.parametrize(("name", "batch"), [("reinforce", {}), ("a2c", {"rollout_steps": 4})])
def test_a_meta_gradient_equals_a_finite_difference(name, batch):
    def preference(rate):
        env = bandit(lambda action: 1.0 * action, limit=2)
        algo = getattr(jaxpg, name)(
            env, num_envs=4, hidden=(5,), optimizer=optax.sgd(rate), **batch
        )
        state, _ = algo.train(algo.init(KEY), 3)
        return algo.distribution(state, jnp.ones(1)).log_prob(1)

    both = jax.jit(jax.value_and_grad(preference))
    difference = (both(0.1002)[0] - both(0.0998)[0]) / 0.0004
    assert both(0.1)[1] == pytest.approx(float(difference), rel=0.01)


def test_members_can_share_gradients_over_a_named_vmap_axis():
    shared = optax.stateless(lambda updates, _: jax.lax.pmean(updates, "members"))

    def moves(optimizer):
        algo = jaxpg.reinforce("CartPole-v1", num_envs=8, horizon=20, optimizer=optimizer)

        def move(key):
            before = algo.init(key)
            return algo.step(before)[0].params["params"]["Dense_1"]["bias"]  # it starts at zero

        return jax.vmap(move, axis_name="members")(jax.random.split(jax.random.key(0), 3))

    apart = moves(optax.sgd(1.0))
    assert_close(moves(optax.chain(shared, optax.sgd(1.0))), apart.mean(0) + 0 * apart)
