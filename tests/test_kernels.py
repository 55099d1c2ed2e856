"""The fused kernels without a GPU: lane by lane, in Pallas's interpreter, and lowered for CUDA."""

import re
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu
from probes import assert_close, bandit, every_operation, small_program

import jaxpg
from benchmarks.agreement import CLASSIC_CONTROL, update_error
from jaxpg.backends import choice, devices
from jaxpg.backends.gpu import elementwise
from jaxpg.backends.lanes import lanewise as lanes
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.operations import OPERATIONS
from jaxpg.envs.resolve import as_task

pytestmark = pytest.mark.kernels
KEY = jax.random.key(0)
no_gpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="describes a CPU-only machine")


def lanewise(function, *batches):
    """`vmap(function)(*batches)`, by the evaluator that the rollout kernel uses."""
    example = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], batches))
    traced = lanes.Lanewise(elementwise.apply, lambda *args: (function(*args),), *example)
    (parts,) = traced([0], traced.shared, *map(lanes.scalars, batches, example))
    size = len(jax.tree.leaves(batches)[0])
    return lanes.assembled((jnp.broadcast_to(x, size) for x in parts), traced.results[0])


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", CLASSIC_CONTROL)
def test_lanes_step_an_environment_as_vmap_does(name):
    task, rng = as_task(name), np.random.default_rng(0)

    def anywhere(like):
        values = rng.normal(0, 2, (200, *like.shape))
        return (values if like.dtype == np.float32 else abs(values) % 2).astype(like.dtype)

    states, actions = jax.tree.map(anywhere, (task.state_shape, task.action_shape))
    example = KEY, task.state_shape, task.action_shape
    draw, step, *_ = program.split_at_first(
        program.Rewriting(program.Operation.bind), task.step, *example
    )
    inputs = jax.vmap(draw, out_axes=0)(jax.random.split(KEY, 200)), states, actions
    found, expected = jax.jit(lambda *xs: (lanewise(step, *xs), jax.vmap(step)(*xs)))(*inputs)
    assert_close(*jax.tree.map(np.float32, (found, expected)), 1e-4)


def test_lanes_compute_every_allowed_operation_as_vmap_does():
    inputs = np.random.default_rng(0).normal(0, 3, (200, 4)).astype("f4")
    assert_close(lanewise(every_operation, inputs), jax.vmap(every_operation)(inputs), 1e-5)


def test_the_probe_of_operations_leaves_none_out():
    traced = program.trace(every_operation, np.zeros(4, "f4"))
    used = {instruction.operation.name for instruction in traced.instructions}
    allowed = {name for name, entry in OPERATIONS.items() if entry.in_lanes}
    assert allowed <= used
    assert elementwise.FORMS.keys() <= allowed


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_lanes_compute_random_programs_as_vmap_does(seed):
    function, inputs = small_program(seed), np.random.default_rng(seed).integers(-2, 3, (50, 6))
    both = jax.jit(lambda x: (lanewise(function, x), jax.vmap(function)(x)))
    np.testing.assert_allclose(*both(inputs.astype("f4")), 1e-5, 1e-5)


@settings(max_examples=4)
@given(
    name=st.sampled_from(["CartPole-v1", "Pendulum-v1", "MountainCar-v0"]),
    num_envs=st.integers(1, 9),
    horizon=st.integers(1, 3),
    hidden=st.integers(1, 20),
    normalize_observations=st.booleans(),
    baseline=st.sampled_from(["none", "value"]),
)
def test_interpreted_kernels_give_the_references_update(name, **options):
    with plgpu.force_gpu_interpret_mode():
        assert update_error(name, **options) < 1e-4


@pytest.mark.parametrize(
    ("name", "num_envs", "width"),
    [*((name, 37, 64) for name in CLASSIC_CONTROL), ("CartPole-v1", 70_001, 100)],
)
def test_the_fused_step_lowers_for_cuda_with_no_loop_left(name, num_envs, width):
    algo = jaxpg.reinforce(name, backend="fused", num_envs=num_envs, hidden=(width,))
    text = lowered_for_cuda(algo.step, jax.eval_shape(algo.init, KEY))
    assert text.count("custom_call @mosaic_gpu") == 3
    assert "stablehlo.while" not in text


def test_a_population_with_its_own_physics_on_a_mesh_lowers_for_cuda():
    def member(gravity, key):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("envs",))
        algo = jaxpg.reinforce(
            "CartPole-v1", env_params={"gravity": gravity}, backend="fused", mesh=mesh
        )
        return algo.step(algo.init(key))[1]

    text = lowered_for_cuda(jax.vmap(member), jnp.arange(3.0), jax.random.split(KEY, 3))
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        ("CartPole-v1", {"hidden": (8, 8)}, "exactly one hidden layer"),
        ("CartPole-v1", {"policy": nn.Dense(2)}, "not the built-in MLP"),
        ("Catch-bsuite", {}, "50 inputs"),
        (bandit(lambda action: jnp.sort(action * jnp.arange(3.0))[1]), {}, "operation sort"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused_with_the_reason(env, options, reason):
    with pytest.raises(ValueError, match=reason):
        jaxpg.reinforce(env, backend="fused", **options)


def test_a_stage_function_that_names_the_kernels_is_refused_likewise():
    policy, where = nn.Dense(2), jaxpg.rollout.start("CartPole-v1", KEY, 2)
    arguments = "CartPole-v1", policy, policy.init(KEY, jnp.zeros(4)), KEY
    with pytest.raises(ValueError, match="not the built-in MLP"):
        jaxpg.rollout.episodes(*arguments, 2, backend="fused")
    with pytest.raises(ValueError, match="whole episodes"):
        jaxpg.rollout.segment(*arguments, where, 3, backend="fused")


@no_gpu
def test_without_a_gpu_auto_leaves_them_and_fused_fails_when_it_runs():
    assert jaxpg.reinforce("CartPole-v1").backend.name != "fused"
    algo = jaxpg.reinforce("CartPole-v1", backend="fused")
    with pytest.raises(ValueError, match="not a Hopper GPU"):
        algo.step(algo.init(KEY))


@pytest.fixture
def checked_hopper(monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability="9.0", memory_stats=dict)
    monkeypatch.setattr(devices, "target", lambda mesh=None: card)
    monkeypatch.setattr(choice, "_CHECKED_ON_A_GPU", True)


@pytest.mark.usefixtures("checked_hopper")
@pytest.mark.parametrize(
    ("algorithm", "env", "hidden", "kernels", "reason"),
    [
        ("reinforce", "CartPole-v1", 8, 3, "allow it; evaluation and any critic run on XLA"),
        ("reinforce", bandit(lambda a: jnp.sort(a * jnp.arange(3.0))[1]), 8, 2, "episodes .*sort"),
        ("reinforce", "CartPole-v1", (8, 8), 1, "episodes .*summed_gradient runs on XLA"),
        ("a2c", "CartPole-v1", 8, 1, "whole episodes.*discounted_sums runs on XLA"),
        ("ppo", "CartPole-v1", 8, 0, "summed_gradient runs on XLA"),
    ],
)
def test_auto_falls_back_stage_by_stage_and_says_which(algorithm, env, hidden, kernels, reason):
    algo = getattr(jaxpg, algorithm)(env, hidden=hidden, activation="relu")
    assert algo.backend.name == ("fused" if kernels else "xla")
    assert re.search(reason, algo.backend.reason)
    text = lowered_for_cuda(algo.step, jax.eval_shape(algo.init, KEY))
    assert text.count("custom_call @mosaic_gpu") == kernels
