"""Flax modules, Linen or NNX, behind the `Model` protocol."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.distributions import Categorical, Gaussian
from jaxpg.models.protocol import Model, Prediction


def stateful_error(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name} has mutable state ({what}), which jaxpg does not carry: it must be a pure "
        "function, with no BatchNorm or dropout, and any memory in a cell's carry"
    )


class NNXNetwork:
    """An NNX module behind `init` and `apply`. Training starts from the weights that it holds."""

    def __init__(self, name: str, module: Any) -> None:
        from flax import nnx  # slow to import, and rarely needed

        if not isinstance(module, nnx.Module):
            raise TypeError(f"{name} must be an instance of a Flax module, not {module!r:.80}")
        graph, params, *others = nnx.split(module, nnx.Param, ...)
        if jax.tree.leaves(others):
            raise stateful_error(name, "variables that are not nnx.Param")
        self._graph, self._params, self._merge = graph, nnx.to_pure_dict(params), nnx.merge
        if first := getattr(module, "initialize_carry", None):
            self.initialize_carry = lambda key, shape: first(shape, nnx.Rngs(key))

    def init(self, key: Array, *inputs: PyTree) -> PyTree:
        return self._params

    def apply(self, params: PyTree, *inputs: PyTree) -> Any:
        return self._merge(self._graph, params)(*inputs)


def _input_shape(cell: Any, observation: PyTree) -> tuple[int, ...]:
    """A cell takes the axes before its features for a batch, so it is told of none."""
    leaves = jax.tree.leaves(observation)
    with suppress(AttributeError, NotImplementedError):
        if cell.num_feature_axes == leaves[0].ndim > 1:
            return leaves[0].shape
    return (sum(leaf.size for leaf in leaves),)


@dataclass(frozen=True, eq=False)
class _Network:
    """A function of one observation, or else a cell: a function of a carry and an observation."""

    network: Any
    observation_shape: PyTree

    def init(self, key: Array, observation: PyTree) -> PyTree:
        if (memory := self.initial_memory()) is None:
            return self.network.init(key, observation)
        return self.network.init(key, memory, observation)

    def initial_memory(self) -> PyTree:
        if not hasattr(self.network, "initialize_carry"):
            return None
        # Once it is bound, it can ask the cells that its `setup` makes.
        cell = self.network.bind({}) if isinstance(self.network, nn.Module) else self.network
        return cell.initialize_carry(jax.random.key(0), _input_shape(cell, self.observation_shape))

    def _call(self, params: PyTree, memory: PyTree, observation: PyTree) -> tuple[PyTree, Any]:
        if memory is None:
            return None, self.network.apply(params, observation)
        result = self.network.apply(params, memory, observation)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("a module that has initialize_carry must return (carry, output)")
        return result


def _is_one_number(output: Any) -> bool:
    return getattr(output, "shape", None) in ((), (1,))


@dataclass(frozen=True, eq=False)
class NetworkPolicy(_Network):
    """A network that returns logits or a distribution, alone or in a pair with a value."""

    parts: tuple[int, ...]  # of a multi-discrete action, whose logits may come as a pair too

    def _has_value(self, output: Any) -> bool:
        is_pair = type(output) is tuple and len(output) == 2
        shapes = [getattr(x, "shape", None) for x in jax.tree.leaves(output)]
        return is_pair and _is_one_number(output[1]) and shapes != [(n,) for n in self.parts]

    def predict(self, params: PyTree, memory: PyTree, observation: PyTree) -> Prediction:
        (memory, output), value = self._call(params, memory, observation), None
        if self._has_value(output):
            output, value = output[0], output[1].reshape(())
        if isinstance(output, Gaussian):
            # An NNX module may hand over a parameter still in its box.
            mean, log_std = (jax.tree.leaves(part)[0] for part in (output.mean, output.log_std))
            # Stacked over time and environments, a scalar would broadcast against the wrong axes.
            output = output.replace(mean=mean, log_std=jnp.atleast_1d(log_std))
        is_logits = not hasattr(output, "log_prob")
        return Prediction(memory, Categorical(output) if is_logits else output, value)


class NetworkCritic(_Network):
    """A network that returns one number."""

    def predict(self, params: PyTree, memory: PyTree, observation: PyTree) -> Prediction:
        memory, output = self._call(params, memory, observation)
        if not _is_one_number(output):
            found = getattr(output, "shape", type(output).__name__)
            raise ValueError(f"critic must return one number, of shape () or (1,), not {found}")
        return Prediction(memory, value=output.reshape(()))


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, Model) and not isinstance(candidate, type)


def as_critic(critic: Any, observation_shape: PyTree) -> Model:
    return critic if is_model(critic) else NetworkCritic(critic, observation_shape)
