"""The fused kernels without a GPU: lane by lane, and in an emulator of their lowered code."""

import random
from functools import partial
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnax.environments import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu
from probes import Probe, assert_close, bandit, choosing, every_operation, small_program

import jaxpg
from benchmarks.agreement import CLASSIC_CONTROL, update_error
from jaxpg.backends.gpu import elementwise
from jaxpg.backends.lanes import lanewise as lanes
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.operations import OPERATIONS
from jaxpg.bench.agreement import for_comparing, one_update
from jaxpg.envs.resolve import as_task
from jaxpg.presets import Preset

pytestmark = pytest.mark.kernels
KEY = jax.random.key(0)
no_gpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="describes a CPU-only machine")


def lanewise(function, *batches):
    """`vmap(function)(*batches)`, by the evaluator that the rollout kernel uses."""
    example = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], batches))
    unrolled = lanes.unrolled(lambda *args: (function(*args),), *example)
    given = dict(zip(unrolled.program.inputs, lanes.scalars(batches, example), strict=True))

    def rule(operation, operands):
        return [elementwise.apply(operation, *operands)]

    parts = unrolled.program.run(unrolled.results[0], unrolled.shared | given, rule)
    size = len(jax.tree.leaves(batches)[0])
    return lanes.assembled((jnp.broadcast_to(x, size) for x in parts), unrolled.result_shapes[0])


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


def lay_out_as_for_a_large_batch(monkeypatch):
    from jaxpg.backends.gpu import gradient, returns, steps, tiles

    monkeypatch.setattr(steps, "SMALL_BATCH", 0)
    monkeypatch.setattr(returns, "NARROW_BATCH", 0)
    monkeypatch.setattr(tiles, "LARGE_TRAJECTORY", 0)
    monkeypatch.setattr(gradient, "_MOST_BLOCKS", 2)


class Own(nn.Module):
    """Weights on the left, a layer with no bias, other activations, and a deviation per state."""

    @nn.compact
    def __call__(self, observation):
        matrix = self.param("matrix", nn.initializers.normal(0.5), (37, len(observation)))
        hidden = nn.leaky_relu(nn.Dense(11)(nn.gelu(matrix @ observation)))
        return jaxpg.Gaussian(nn.tanh(nn.Dense(1)(hidden)), nn.Dense(1)(hidden) - 1)


ONE_PASS = {"epochs": 1, "minibatches": 1}
SHORT = {"num_envs": 5, "rollout_steps": 20, "hidden": 3} | ONE_PASS
WIDE = {"hidden": 130, "activation": "relu", "normalize_observations": True}
CASES = {
    "REINFORCE": ("reinforce", "CartPole-v1", {"num_envs": 21, "horizon": 67, "hidden": 24}),
    "a critic": ("reinforce", "Acrobot-v1", {"num_envs": 3, "horizon": 3, "baseline": "value"}),
    "A2C": ("a2c", "Reacher-misc", {"num_envs": 5, "rollout_steps": 4} | WIDE),
    "PPO": ("ppo", "CartPole-v1", {"num_envs": 33, "hidden": (20, 7)} | ONE_PASS),
    "a mask": ("reinforce", choosing((3,), (3,)), {"num_envs": 9, "hidden": 5}),
    "a joint mask": ("reinforce", choosing((2, 3), (2, 3)), {"num_envs": 9, "hidden": 5}),
    "drawn physics": ("ppo", "CartPole-v1", {"randomize": {"gravity": (5, 15)}} | SHORT),
    "memory": ("ppo", "CartPole-v1", {"memory": "gru", "shared_trunk": True} | SHORT),
    "own": ("ppo", "Pendulum-v1", {"rollout_steps": 3, "policy": Own(), "hidden": 3} | ONE_PASS),
}


@pytest.mark.parametrize(
    ("case", "is_large"),
    [
        (x, False)
        for x in ("REINFORCE", "a critic", "PPO", "a mask", "a joint mask", "drawn physics")
    ]
    + [(x, True) for x in ("REINFORCE", "A2C", "own", "memory")],
)
def test_the_kernels_give_the_references_update(emulator, monkeypatch, case, is_large):
    algo, env, options = CASES[case]
    if is_large:
        lay_out_as_for_a_large_batch(monkeypatch)
    kernels = ["rollout", "returns", *["gradient"] * (algo != "ppo"), "delivery"]
    assert update_error(env, algo, **options) < 1e-4
    assert emulator.launched == kernels


@pytest.mark.parametrize("seed", range(3))
def test_they_do_for_any_algorithm_network_and_size(emulator, seed):
    pick = random.Random(seed).choice
    algo, widths = ("reinforce", "a2c")[seed % 2], [pick(range(1, 65)) for _ in range(seed % 3)]
    options = {
        "hidden": widths,
        "activation": pick(["relu", "tanh"]),
        "num_envs": pick(range(1, 70)),
    }
    options["horizon" if algo == "reinforce" else "rollout_steps"] = pick(range(1, 6))
    if algo == "reinforce":  # such short episodes may all earn the same, and a baseline cancel it
        options["baseline"] = "none"
    assert update_error(pick(CLASSIC_CONTROL), algo, **options) < 1e-4
    assert "rollout" in emulator.launched


def test_they_do_in_pallas_interpreter():
    with plgpu.force_gpu_interpret_mode():
        assert update_error("CartPole-v1", num_envs=3, horizon=2, hidden=5) < 1e-4


@pytest.mark.parametrize("greedy", [False, True])
def test_evaluation_goes_on_over_several_launches_to_a_traced_limit(emulator, monkeypatch, greedy):
    from jaxpg.backends.gpu import rollout

    monkeypatch.setattr(rollout, "_MOST_BLOCKS_AT_ONCE", 1)
    policy = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    env = Probe(
        lambda key: jax.random.normal(key, (4,)),
        lambda key, x, action: (x, x[action], jax.random.uniform(key) < 0.03),
    )

    def returns(backend, limit):
        params = env.default_params.replace(max_steps_in_episode=limit)
        algo = jaxpg.reinforce(env, env_params=params, policy=policy, horizon=1, backend=backend)
        return algo.evaluate(algo.init(KEY), KEY, 19, greedy)

    both = jax.jit(lambda limit: (returns("fused", limit), returns("reference", limit)))
    assert_close(*both(47))
    assert emulator.launched == ["rollout"] * 3


def test_lowered_code_computes_every_allowed_operation_also_on_constants(emulator):
    def step(key, seen, action):
        groups = every_operation(seen)
        sums = [(x * np.linspace(1, 2, len(x), dtype="f4")).sum() for x in groups]
        return jnp.stack([*sums, jnp.logical_not(True)]), 0.0, jnp.logical_not(True)

    env, policy = Probe(lambda key: 3 * jax.random.normal(key, (4,)), step, 2), nn.Dense(2)
    params = policy.init(KEY, jnp.zeros(4))

    def seen(backend):
        return jaxpg.rollout.episodes(env, policy, params, KEY, 200, backend=backend).observation

    np.testing.assert_allclose(*jax.jit(lambda: (seen("fused"), seen("reference")))(), 1e-4, 1e-3)


def test_populations_of_populations_with_their_own_physics_agree(emulator):
    def update(backend, gravity, key):
        options = {"env_params": {"gravity": gravity}, "gamma": gravity / 20, "horizon": 4}
        algo = for_comparing(
            Preset("CartPole-v1", "reinforce"), backend, num_envs=70, hidden=9, **options
        )
        return one_update(algo, key)

    def population(backend):
        members = jax.vmap(jax.vmap(partial(update, backend), (0, None)), (None, 0))
        return jax.jit(members)(jnp.array([5.0, 15.0, 9.0]), jax.random.split(KEY))

    assert_close(population("fused"), population("reference"), 1e-3)


def test_meta_gradients_pass_the_kernels_on_a_mesh(emulator):
    def slope(backend):
        def outcome(rate):
            options = {"horizon": 5, "num_envs": 6, "hidden": 7, "weight_init": "uniform"}
            options["mesh"] = jax.sharding.Mesh(jax.devices()[:2], ("envs",))
            algo = jaxpg.reinforce(
                "Pendulum-v1", optimizer=optax.sgd(rate), backend=backend, **options
            )
            return algo.train(algo.init(KEY), 2)[0].params["params"]["Dense_1"]["kernel"].var()

        return jax.jit(jax.grad(outcome))(0.001)

    assert slope("fused") == pytest.approx(float(slope("reference")), rel=1e-3)
    assert "rollout" in emulator.launched


def test_a_population_may_be_larger_than_a_grids_second_axis(emulator):
    from jaxpg.backends.gpu.launch import Kernel

    def body(block, operands, results):
        results[0][0] = operands[0][0]

    copy = Kernel("copy", body, 1, [jax.ShapeDtypeStruct((1,), "f4")])
    first_block = mock.patch.object(emulator.Grid, "gpu_block_id", side_effect=ZeroDivisionError)
    with first_block, pytest.raises(Exception, match="ZeroDivisionError"):  # so the grid is allowed
        jax.block_until_ready(jax.vmap(copy)(jnp.zeros((70_000, 1))))


def test_the_emulator_notices_a_missing_barrier(emulator, monkeypatch):
    monkeypatch.setattr("jaxpg.backends.gpu.code.barrier", lambda: None)
    with pytest.raises(Exception, match="a read of what another warp wrote"):
        update_error("CartPole-v1", num_envs=3, horizon=2)


@pytest.mark.parametrize(("name", "kernels"), [("reinforce", 4), ("a2c", 3)])
def test_the_fused_step_lowers_for_cuda_from_anywhere_with_no_loop_left(name, kernels):
    algo = getattr(jaxpg, name)("CartPole-v1", backend="fused")
    text = lowered_for_cuda(algo.step, jax.eval_shape(algo.init, KEY))
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert name == "a2c" or "stablehlo.while" not in text


def _printing(action):
    jax.debug.print("")
    return 1.0


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        ("CartPole-v1", {"hidden": (65, 8)}, "65 and 8 hidden units"),
        ("CartPole-v1", {"hidden": 1025}, "1025 hidden units"),
        ("CartPole-v1", {"hidden": (64, 64, 64)}, "a layer of 64 units"),
        ("CartPole-v1", {"policy": nn.Sequential([nn.Dense(9), nn.elu, nn.Dense(2)])}, "expm1"),
        (bandit(lambda action: 1.0, spaces.Box(-1, 1, (17,))), {}, "a layer of 17 units"),
        ("Breakout-MinAtar", {}, "does not fit registers"),
        (bandit(_printing), {}, "side effect"),
        (bandit(lambda action: jnp.sort(action * jnp.arange(3.0))[1]), {}, "operation sort"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused_with_the_reason(env, options, reason):
    with pytest.raises(ValueError, match=reason):
        jaxpg.reinforce(env, backend="fused", **options)


def test_a_stage_function_that_names_the_kernels_is_refused_likewise():
    policy, where = jaxpg.MLP(2, (99, 99)), jaxpg.rollout.start("CartPole-v1", KEY, 2)
    arguments = "CartPole-v1", policy, policy.init(KEY, jnp.zeros(4)), KEY
    with pytest.raises(ValueError, match="99 and 99 hidden units"):
        jaxpg.rollout.segment(*arguments, where, 3, backend="fused")


@no_gpu
def test_without_a_gpu_auto_leaves_them_and_fused_fails_when_it_runs():
    assert jaxpg.reinforce("CartPole-v1").backend.name != "fused"
    algo = jaxpg.reinforce("CartPole-v1", backend="fused")
    with pytest.raises(ValueError, match="not an NVIDIA GPU"):
        algo.step(algo.init(KEY))
