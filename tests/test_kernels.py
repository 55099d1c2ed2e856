"""The fused kernels without a GPU: lane by lane, in Pallas's interpreter, and lowered for CUDA."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from probes import assert_close, bandit, every_operation

import jaxpg
from benchmarks.agreement import CLASSIC_CONTROL, update_error
from jaxpg.envs import Task
from jaxpg.kernels import elementwise, lanes

pytestmark = pytest.mark.kernels
KEY = jax.random.key(0)
no_gpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="describes a CPU-only machine")


def lanewise(function, *batches):
    """`vmap(function)(*batches)`, by the evaluator that the rollout kernel uses."""
    example = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], batches))
    traced = lanes.Lanewise(lambda *args: (function(*args),), *example)
    (parts,) = traced([0], traced.shared, *map(lanes.scalars, batches, example))
    size = len(jax.tree.leaves(batches)[0])
    return lanes.assembled((jnp.broadcast_to(x, size) for x in parts), traced.results[0])


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", CLASSIC_CONTROL)
def test_lanes_step_an_environment_as_vmap_does(name):
    task, rng = Task(name), np.random.default_rng(0)

    def anywhere(like):
        values = rng.normal(0, 2, (200, *like.shape))
        return (values if like.dtype == np.float32 else abs(values) % 2).astype(like.dtype)

    states, actions = jax.tree.map(anywhere, (task.shapes[1], task.action_shape))
    draw, step, _ = jaxpg.compute.program.split_at_key(
        lambda *args: task.step(*args, restart=False), KEY, task.shapes[1], task.action_shape
    )
    inputs = jax.vmap(draw, out_axes=0)(jax.random.split(KEY, 200)), states, actions
    found, expected = jax.jit(lambda *xs: (lanewise(step, *xs), jax.vmap(step)(*xs)))(*inputs)
    assert_close(*jax.tree.map(np.float32, (found, expected)), 1e-4)


def test_lanes_compute_every_allowed_operation_as_vmap_does():
    inputs = np.random.default_rng(0).normal(0, 3, (200, 4)).astype("f4")
    assert_close(lanewise(every_operation, inputs), jax.vmap(every_operation)(inputs), 1e-5)


def test_the_probe_of_operations_leaves_none_out():
    traced = jaxpg.compute.program.trace(every_operation, np.zeros(4, "f4"))
    used = {step.equation.primitive.name for step in traced.operations}
    allowed = set(elementwise.REWRITTEN).union(*elementwise.NATIVE.values())
    assert allowed <= used


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {"normalize_observations": True}),
        ("Pendulum-v1", {"env_params": {"g": 5.0}}),
    ],
)
def test_interpreted_kernels_give_the_update_that_xla_gives(name, options):
    with plgpu.force_gpu_interpret_mode():
        assert update_error(name, num_envs=5, horizon=3, hidden=(10,), **options) < 1e-4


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


@no_gpu
def test_without_a_gpu_auto_takes_xla_and_fused_fails_when_it_runs():
    name, reason = jaxpg.reinforce("CartPole-v1").backend
    assert name == "xla"
    assert "not a Hopper GPU" in reason
    algo = jaxpg.reinforce("CartPole-v1", backend="fused")
    with pytest.raises(ValueError, match="not a Hopper GPU"):
        algo.step(algo.init(KEY))
