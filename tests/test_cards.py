"""Whole updates, compiled through XLA and ptxas for cards that are not there."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from test_docs import ROOT, blocks

import jaxpg
from jaxpg import bench, rollout
from jaxpg.backends.cards import CARDS
from jaxpg.cli import main

pytestmark = [pytest.mark.cards, pytest.mark.kernels]


def compile_every_kind_of_kernel(name):
    mesh, deep, wide = bench.card(name), jaxpg.MLP(3, (64, 64), "tanh"), jaxpg.MLP(3)
    large = bench.cost(jaxpg.reinforce("CartPole-v1", num_envs=65_536, backend="fused", mesh=mesh))
    assert large.temporary_bytes < 0.9e9

    def other_layouts(key):
        def arguments(policy):
            return "MountainCar-v0", policy, policy.init(key, jnp.zeros(2)), key

        starts = (rollout.start("MountainCar-v0", key, num_envs) for num_envs in (64, 8192))
        segments = [rollout.segment(*arguments(deep), x, 8, backend="fused") for x in starts]
        return segments, rollout.episode_returns(*arguments(wide), 100, backend="fused")

    key = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=NamedSharding(mesh, PartitionSpec()))
    jax.jit(other_layouts).lower(key).compile()


@pytest.mark.parametrize("name", CARDS)
def test_the_kernels_compile_for_each_card_and_spill_no_register(name, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # Each card needs a process of its own.
    done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = done.stdout + done.stderr
    assert set(re.findall(r"for 'sm_(\d+)", said)) == {f"{CARDS[name].major}{CARDS[name].minor}"}
    assert re.findall(r"(\d+) bytes spill stores", said) == ["0"] * 7


def launches(algorithm, **options):
    algo = getattr(jaxpg, algorithm)("CartPole-v1", mesh=bench.card("H100"), **options)
    return bench.cost(algo).launches


def test_ppo_takes_few_launches():
    assert 250 < launches("ppo", num_envs=4096, backend="fused") <= 500


def test_on_xla_a_step_takes_two_launches():
    short, longer = (launches("reinforce", horizon=x, backend="xla") for x in (3, 6))
    assert 3 <= longer - short <= 8


def test_the_command_sizes_a_job(capsys):
    assert (
        main(["bench", "--card", "h100", "--backend", "fused", "--num-envs", "1024", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["card"] == "NVIDIA H100"
    assert 4 < result["results"][0]["launches"] <= 25


def test_on_xla_a_wide_policy_stays_near_its_estimate_of_memory():
    options = {"num_envs": 32_768, "hidden": 1024, "backend": "xla", "mesh": bench.card("H100")}
    algo = jaxpg.reinforce("CartPole-v1", **options)
    assert bench.cost(algo).temporary_bytes < 1.5 * algo.batch_bytes


def test_the_manuals_example_sizes_a_job_on_several_cards_of_one_kind():
    (script,) = blocks(ROOT / "docs/gpu.md", 'python title="sizing.py"')
    exec(script, {})
    with pytest.raises(ValueError, match="one kind of card"):
        bench.cost(jaxpg.reinforce("CartPole-v1", backend="fused", mesh=bench.card("A100")))


def test_auto_takes_no_kernel_that_it_cannot_check():
    name, reason = jaxpg.reinforce("CartPole-v1", mesh=bench.card("B200")).backend
    assert name == "xla"
    assert "the card is not there" in reason


if __name__ == "__main__":
    compile_every_kind_of_kernel(sys.argv[1])
