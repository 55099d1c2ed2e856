"""ONNX models, in ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from test_docs import ROOT, blocks

import jaxpg
from jaxpg.runs import exporting

pytestmark = pytest.mark.onnx


class Warm(nn.GRUCell):
    def initialize_carry(self, rng, input_shape):
        return jnp.array([0.5, -1])


CASES = {
    "statistics and scaling": ("Pendulum-v1", {"normalize_observations": True}),
    "pixels and an lstm": (probes.pictures(), {"encoder": "cnn", "memory": "lstm"}),
    "one-hot and a gru": ("FrozenLake-misc", {"memory": "gru", "activation": "gelu"}),
    "counts and a trunk": ("FourRooms-misc", {"shared_trunk": True}),
    "mask": (probes.choosing((5,), (5,)), {"normalize_observations": True}),
    "masks by part": (probes.choosing((2, 3), (5,)), {}),
    "joint mask": (probes.choosing((2, 3), (2, 3)), {}),
    "own cell": ("CartPole-v1", {"policy": Warm(2)}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_acts_as_act_does_over_several_steps(name):
    import onnxruntime

    env, options = CASES[name]
    algo = jaxpg.a2c(env, hidden=(6, 5), num_envs=2, backend="reference", **options)
    shapes = jax.eval_shape(algo.init, key := jax.random.key(0))
    statistics = jax.tree.map(jnp.exp, probes.random_like(shapes.observation_stats))
    state = jaxpg.State(
        probes.random_like(shapes.params), None, key, 0, None, observation_stats=statistics
    )
    model = exporting.to_onnx(algo, state)
    session = onnxruntime.InferenceSession(model.content)
    assert [x.name for x in session.get_inputs()] == list(model.inputs)
    assert [x.name for x in session.get_outputs()] == list(model.outputs)

    @jax.jit
    @jax.vmap
    def step(key, memory):
        observation = algo.task.reset(key)[0]
        return observation, *algo.act(state, key, observation, greedy=True, memory=memory)

    memory = jax.tree.map(lambda x: jnp.stack([x] * 7), algo.initial_memory())
    starts = session.get_modelmeta().custom_metadata_map
    theirs = [
        np.broadcast_to(np.float32(json.loads(starts.get(name, "0"))), (7, *port["shape"][1:]))
        for name, port in model.inputs.items()
        if name.startswith("memory")
    ]
    for keys in jax.random.split(key, (3, 7)):
        observation, action, memory = step(keys, memory)
        arrays = map(np.array, [*jax.tree.leaves(observation), *theirs])
        found, *theirs = session.run(None, dict(zip(model.inputs, arrays, strict=True)))
        assert found.dtype == action.dtype
        probes.assert_close([found, *theirs], [action, *jax.tree.leaves(memory)])


def test_a_conversion_that_acts_otherwise_is_not_given_out(monkeypatch):
    algo, convert = jaxpg.reinforce("CartPole-v1", backend="reference"), exporting._converted

    def flipped(act, *others):
        return convert(lambda x: [1 - act(x)[0]], *others)

    monkeypatch.setattr(exporting, "_converted", flipped)
    with pytest.raises(ValueError, match="does not act as"):
        exporting.to_onnx(algo, algo.init(jax.random.key(0)))


def test_the_manuals_policy_balances_gymnasiums_pole_with_no_jax(run, result):
    page = ROOT / "docs/export.md"
    (commands,), (script,) = blocks(page, "sh"), blocks(page, 'python title="play.py"')
    lines = [line.split()[1:] for line in commands.splitlines() if line.startswith("jaxpg")]
    assert [run(*words)[0] for words in lines] == [0, 0]
    guard = "import sys; sys.modules['jax'] = sys.modules['jaxpg'] = None\n"
    assert not subprocess.run(
        [sys.executable, "-c", guard + script], check=True, capture_output=True
    ).stderr

    Path("policy.onnx").write_text("mine")
    probes.assert_refused(run(*lines[-1]), "--overwrite")
    assert Path("policy.onnx").read_text() == "mine"
    ports = result(*lines[-1], "--overwrite")
    assert ports["inputs"] == {"observation": {"dtype": "float32", "shape": ["batch", 4]}}
    assert ports["outputs"] == {"action": {"dtype": "int32", "shape": ["batch"]}}
