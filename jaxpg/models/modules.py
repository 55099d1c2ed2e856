"""Flax modules, Linen or NNX, behind the `Model` protocol."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.distributions import Categorical, Gaussian
from jaxpg.models.protocol import Model, Prediction


def stateful_error(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name} has mutable state ({what}), which jaxpg does not carry: it must be a pure "
        "function of one observation, with no BatchNorm, dropout or recurrence"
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

    def init(self, key: Array, observation: PyTree) -> PyTree:
        return self._params

    def apply(self, params: PyTree, observation: PyTree) -> Any:
        return self._merge(self._graph, params)(observation)


@dataclass(frozen=True, eq=False)
class _FeedForward:
    network: Any

    def init(self, key: Array, observation: PyTree) -> PyTree:
        return self.network.init(key, observation)

    def initial_memory(self) -> None:
        return None


class NetworkPolicy(_FeedForward):
    """A network that returns logits or a distribution."""

    def predict(self, params: PyTree, memory: None, observation: PyTree) -> Prediction:
        output = self.network.apply(params, observation)
        if isinstance(output, Gaussian):
            # An NNX module may hand over a parameter still in its box.
            mean, log_std = (jax.tree.leaves(part)[0] for part in (output.mean, output.log_std))
            # Stacked over time and environments, a scalar would broadcast against the wrong axes.
            output = output.replace(mean=mean, log_std=jnp.atleast_1d(log_std))
        is_logits = not hasattr(output, "log_prob")
        return Prediction(distribution=Categorical(output) if is_logits else output)


class NetworkCritic(_FeedForward):
    """A network that returns one number."""

    def predict(self, params: PyTree, memory: None, observation: PyTree) -> Prediction:
        output = self.network.apply(params, observation)
        if getattr(output, "shape", None) not in ((), (1,)):
            found = getattr(output, "shape", type(output).__name__)
            raise ValueError(f"critic must return one number, of shape () or (1,), not {found}")
        return Prediction(value=output.reshape(()))


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, Model) and not isinstance(candidate, type)


def as_critic(critic: Any) -> Model:
    return critic if is_model(critic) else NetworkCritic(critic)
