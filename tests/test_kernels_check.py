"""How "auto" comes to trust the GPU kernels. The emulator stands in for the card."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec
from probes import bandit

import jaxpg
from jaxpg.backends import devices
from jaxpg.backends.gpu import requirements

pytestmark = pytest.mark.kernels
SMALL = {"hidden": 8, "activation": "relu"}
PASSED = "the kernels passed their check"


@pytest.fixture(autouse=True)
def card(emulator, monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda device: False)
    monkeypatch.setattr(requirements, "of_device", lambda device: None)
    monkeypatch.setattr("jaxpg.backends.gpu.check._verdicts", {})


def sorting(action):
    return jnp.sort(action * jnp.arange(3.0))[1]


@pytest.mark.parametrize(
    ("algorithm", "env", "hidden", "kernels", "reason"),
    [
        ("reinforce", "CartPole-v1", 8, "delivery gradient returns rollout", "$"),
        ("reinforce", bandit(sorting), 8, "delivery gradient returns", "; the rollout .*sort"),
        ("ppo", "Pendulum-v1", (8, 8), "delivery returns rollout", "; the policy's .*; the critic"),
    ],
)
def test_it_tries_and_takes_each_that_applies_and_names_the_rest(
    emulator, algorithm, env, hidden, kernels, reason
):
    algo = getattr(jaxpg, algorithm)(env, hidden=hidden)
    assert algo.backend.name == "fused"
    assert re.match(PASSED + reason, algo.backend.reason)
    assert sorted(emulator.launched) == kernels.split()
    traced = algo.step.trace(jax.eval_shape(algo.init, jax.random.key(0)))
    assert sorted(set(re.findall(r"kernel=(\w+)", str(traced.jaxpr)))) == kernels.split()


def test_it_tries_none_if_no_rollout_or_gradient_has_one(emulator):
    assert jaxpg.ppo(bandit(sorting)).backend.name == "xla"
    assert not emulator.launched


def test_one_environment_and_policy_is_tried_once(emulator):
    jaxpg.reinforce("MountainCar-v0", **SMALL)
    emulator.launched.clear()
    assert (
        jaxpg.reinforce("MountainCar-v0", num_envs=9, gamma=0.5, **SMALL).backend.reason == PASSED
    )
    assert not emulator.launched
    jaxpg.reinforce("MountainCar-v0", hidden=9)
    assert "rollout" in emulator.launched


def test_the_check_runs_while_the_algorithm_is_built_under_transformations(emulator):
    mesh, choices = jax.make_mesh((2,), ("members",)), []

    def build(gravity):
        choices.append(
            jaxpg.reinforce("CartPole-v1", env_params={"gravity": gravity}, **SMALL).backend
        )
        return gravity

    specs = {"in_specs": PartitionSpec("members"), "out_specs": PartitionSpec("members")}
    jax.vmap(build)(jnp.ones(2))
    assert emulator.launched.count("rollout") == 1
    jax.jit(jax.grad(build))(1.0)
    with jax.set_mesh(mesh):
        gravities = jax.device_put(jnp.ones(4), PartitionSpec("members"))
        jax.jit(jax.shard_map(jax.vmap(build), check_vma=False, **specs))(gravities)
    assert choices == [("fused", PASSED)] * 3


@pytest.mark.parametrize(
    ("operation", "fault", "reason"),
    [
        ("sin", lambda x: x, "the rollout differs"),
        ("negf", lambda x: x, "differs"),
        ("cos", lambda x: 1 / 0, "Error"),
    ],
)
def test_a_card_that_computes_wrongly_gets_xla_and_the_reason(
    emulator, monkeypatch, operation, fault, reason
):
    monkeypatch.setitem(emulator.arithmetic.ELEMENTWISE, operation, fault)
    name, why = jaxpg.reinforce("Pendulum-v1", **SMALL).backend
    assert name == "xla"
    assert re.match(f"the kernels did not pass their check: .*{reason}", why)
