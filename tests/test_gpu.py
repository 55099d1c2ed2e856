"""The kernels, and the accelerator's form of the XLA path, on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import Probe, assert_close, every_operation, flat

import jaxpg
from benchmarks.agreement import CLASSIC_CONTROL, float64_error, update_error
from jaxpg.bench.agreement import for_comparing, one_update
from jaxpg.presets import Preset

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"num_envs": 37}) for name in CLASSIC_CONTROL),
        *((name, {"num_envs": 9001, "horizon": 7, "hidden": (50,)}) for name in CLASSIC_CONTROL),
        ("CartPole-v1", {"num_envs": 1, "hidden": (1,)}),
        ("CartPole-v1", {"num_envs": 301, "hidden": (512,), "horizon": 500}),
        ("CartPole-v1", {"num_envs": 70_001, "horizon": 3, "hidden": (256,)}),
        ("CartPole-v1", {"baseline": "value", "normalize_observations": True}),
        ("Pendulum-v1", {"baseline": "leave_one_out", "scale_rewards": True}),
        ("Reacher-misc", {}),
    ],
    ids=str,
)
def test_the_kernels_give_the_references_update(name, options):
    assert update_error(name, **{"horizon": 47} | options) < 1e-3


@pytest.mark.parametrize("num_envs", [37, 9001])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_the_kernels_serve_two_layers_and_restarts(name, algo, num_envs):
    assert update_error(name, algo, num_envs=num_envs, rollout_steps=24) < 1e-3


def test_auto_takes_them_and_ppos_first_ratio_is_one():
    algo = jaxpg.ppo("CartPole-v1", epochs=1, minibatches=1, clip=1e-5, weight_init="uniform")
    assert algo.backend.name == "fused", algo.backend.reason
    assert algo.step(algo.init(KEY))[1].clip_fraction == 0


def test_a_batch_whose_slopes_are_written_in_parts_agrees_with_xla():
    both = (
        for_comparing(Preset("CartPole-v1", "reinforce"), backend, num_envs=2**20, horizon=17)
        for backend in ("fused", "xla")
    )
    assert_close(*(one_update(algo, KEY)[0] for algo in both), 1e-2)


@pytest.mark.parametrize("group", range(3))
def test_every_allowed_operation_agrees_with_the_reference(group):
    def move(key, seen, action):
        results = every_operation(seen)[group]
        return seen, (results * np.linspace(1, 2, len(results), dtype="f4")).sum(), False

    env, policy = Probe(lambda key: 3 * jax.random.normal(key, (4,)), move, 2), jaxpg.MLP(2, (8,))
    params = policy.init(KEY, jnp.zeros(4))

    def rewards(backend):
        return jax.jit(
            lambda: jaxpg.rollout.episodes(env, policy, params, KEY, 999, backend=backend).reward
        )()

    np.testing.assert_allclose(rewards("fused"), rewards("reference"), rtol=1e-4, atol=1e-3)


def test_a_population_with_its_own_physics_agrees_with_xla():
    def population(backend):
        def member(gravity, key):
            options = {"env_params": {"gravity": gravity}, "gamma": gravity / 20, "horizon": 47}
            preset = Preset("CartPole-v1", "reinforce")
            return one_update(for_comparing(preset, backend, num_envs=13, **options), key)[0]

        return jax.jit(jax.vmap(member))(jnp.linspace(5, 15, 7), jax.random.split(KEY, 7))

    assert_close(population("fused"), population("xla"), 1e-3)


def test_the_kernels_run_on_a_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("envs",))
    assert update_error("CartPole-v1", num_envs=24 * jax.device_count(), mesh=mesh) < 1e-3


def test_meta_gradients_pass_the_kernels():
    def slope(backend):
        def outcome(rate):
            algo = jaxpg.reinforce("CartPole-v1", optimizer=optax.sgd(rate), backend=backend)
            return algo.train(algo.init(KEY), 2)[0].params["params"]["Dense_1"]["kernel"].var()

        return jax.jit(jax.grad(outcome))(0.001)

    assert slope("fused") == pytest.approx(float(slope("xla")), rel=1e-2)


def test_the_kernels_solve_cartpole_and_match_float64():
    algo = jaxpg.reinforce("CartPole-v1", backend="fused")
    state, _ = algo.train(algo.init(KEY), 100)
    assert algo.evaluate(state, KEY).mean() >= 475
    assert float64_error(algo, state.params) < 1e-3


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo"])
def test_the_xla_path_gives_the_update_that_a_cpu_gives(name):
    def update(platform):
        with jax.default_device(platform), jax.default_matmul_precision("highest"):
            options = {"hidden": (17, 9), "num_envs": 12, "optimizer": optax.sgd(0.01)}
            algo = getattr(jaxpg, name)("CartPole-v1", weight_init="uniform", **options)
            before = algo.init(jax.random.key(0))
            return flat(algo.step(before)[0].params) - flat(before.params)

    assert_close(update("gpu"), update("cpu"), 1e-3)
