"""Takes a model through a batch that was played, with its memory if it has any."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg.backends import Backend, ModelObjective
from jaxpg.models import Model, Prediction
from jaxpg.returns import Mask
from jaxpg.sizes import repeated


class History(NamedTuple):
    """All that a model's memory follows from, beside the observations."""

    memory: PyTree = None  # each environment's, at the first step. None if episodes begin there
    ended: Mask | None = None  # the steps after which it is cleared


def _first_memory(model: Model, history: History, samples: PyTree) -> PyTree:
    if history.memory is not None:
        return history.memory
    return repeated(model.initial_memory(), jax.tree.leaves(samples)[0].shape[1])


def _step(
    model: Model, of_prediction: Callable[..., Any], params: PyTree, memory: PyTree, sample: Any
) -> tuple[PyTree, PyTree]:
    (observation, *others), ended = sample
    prediction: Prediction = model.predict(params, memory, observation)
    memory = prediction.memory
    if ended is not None:
        memory = jax.tree.map(partial(jnp.where, ended), model.initial_memory(), memory)
    return memory, of_prediction(prediction, *others)


def replay(
    model: Model,
    params: PyTree,
    of_prediction: Callable[..., Any],
    samples: tuple[PyTree, ...],
    mask: Mask | None,
    history: History,
    backend: Backend,
) -> tuple[PyTree, PyTree]:
    """The last memory, and `of_prediction(prediction, *others)` at each (observation, *others)."""
    step = partial(_step, model, of_prediction, params)
    memory = _first_memory(model, history, samples)
    return backend.map_sequences(step, memory, (samples, history.ended), mask)


def summed_gradient(
    objective: ModelObjective,
    params: PyTree,
    samples: tuple[PyTree, ...],
    mask: Mask | None,
    history: History,
    backend: Backend,
) -> tuple[PyTree, Any]:
    """The objective's gradient and its extras, summed over steps. It runs back through memory."""
    if (memory := _first_memory(objective.model, history, samples)) is None:
        return backend.summed_gradient(objective, params, samples, mask)
    step = partial(_step, objective.model, objective.of_prediction)
    return backend.sequence_gradient(step, params, memory, (samples, history.ended), mask)
