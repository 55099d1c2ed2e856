"""A policy's greedy action as an ONNX model, which is run and checked before it is given out."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.runs.checkpoints import named_leaves
from jaxpg.sizes import size_in_bytes

_MOST_BYTES = 10**9  # of weights. An ONNX file holds 2 GB
_OPSET = 21
_TRIALS = 64
_TOLERANCE = 1e-3

Ports = dict[str, dict[str, Any]]


class OnnxModel(NamedTuple):
    content: bytes
    inputs: Ports  # each name's dtype and shape
    outputs: Ports


def _ports(named: dict[str, Any]) -> Ports:
    return {
        name: {"dtype": x.dtype.name, "shape": ["batch", *x.shape]} for name, x in named.items()
    }


def _converted(function: Callable[..., Any], inputs: dict[str, Any], outputs: list[str]) -> Any:
    import jax2onnx
    import onnx_ir.passes.common

    # Traced beforehand, since jax2onnx swaps Flax's layers for ones that `vmap` cannot batch.
    traced, _ = jax.closure_convert(function, *inputs.values())
    batched = [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in inputs.values()]
    names = {"return_mode": "ir", "input_names": list(inputs), "output_names": outputs}
    try:
        model = jax2onnx.to_onnx(
            jax.vmap(traced), batched, model_name="policy", opset=_OPSET, **names
        )
    except Exception as error:  # of many types
        raise ValueError(f"jax2onnx cannot convert this policy: {error}") from error
    # ONNX Runtime would warn of each constant that is left unused.
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model)
    return onnx_ir.to_proto(model)


def _trial_batch(like: Any, generator: np.random.Generator) -> np.ndarray:
    shape, is_real = (_TRIALS, *like.shape), jnp.issubdtype(like.dtype, jnp.floating)
    values = generator.normal(size=shape) if is_real else generator.integers(2, size=shape)
    return values.astype(like.dtype)


def _check(content: bytes, function: Callable[..., Any], inputs: dict[str, Any]) -> None:
    import onnxruntime

    generator, quiet = np.random.default_rng(0), onnxruntime.SessionOptions()
    quiet.log_severity_level = 4  # it would print what it also raises
    batch = {name: _trial_batch(like, generator) for name, like in inputs.items()}
    try:
        session = onnxruntime.InferenceSession(content, quiet, ["CPUExecutionProvider"])
        found = session.run(None, batch)
    except Exception as error:  # its errors share no other base
        raise ValueError(f"ONNX Runtime cannot run this policy: {error}") from error
    for ours, wanted in zip(found, jax.jit(jax.vmap(function))(*batch.values()), strict=True):
        wanted = np.asarray(wanted, float)
        margin = _TOLERANCE * np.nan_to_num(abs(wanted)).max()
        is_close = ours.shape == wanted.shape and np.isclose(ours, wanted, 0, margin, True)
        if np.mean(is_close) < 0.95:  # rounding may break a tie the other way
            raise ValueError("the converted policy does not act as the saved one does")


def to_onnx(algo: Algorithm, state: State) -> OnnxModel:
    """Each array of the observation and of the memory is an input, with a batch axis in front."""
    state = state.replace(key=None, actors=None)  # ONNX has no type for a key
    if (size := size_in_bytes(state.params)) > _MOST_BYTES:
        raise ValueError(f"the policy takes {size / 1e9:.2g} GB, and the limit is 1 GB")
    shapes = algo.task.observation_shape, jax.eval_shape(algo.initial_memory)
    inputs = named_leaves({"observation": shapes[0]}) | named_leaves({"memory": shapes[1]})

    def act(*leaves: Array) -> list[Array]:
        observation, memory = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        choices, memory = algo.distribution(state, observation, memory=memory)
        return [algo.task.env_action(choices.mode()), *jax.tree.leaves(memory)]

    action = jax.eval_shape(act, *inputs.values())[0]
    outputs = {"action": action} | named_leaves({"next_memory": shapes[1]})
    model = _converted(act, inputs, list(outputs))
    for name, first in named_leaves({"memory": algo.initial_memory()}).items():
        if np.any(first):  # which only a user's own cell can make it
            model.metadata_props.add(key=name, value=json.dumps(np.asarray(first).tolist()))
    _check(content := model.SerializeToString(), act, inputs)
    return OnnxModel(content, _ports(inputs), _ports(outputs))
