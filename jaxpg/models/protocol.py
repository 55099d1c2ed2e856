"""The one way in which any policy or critic is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, PyTree

from jaxpg.distributions import Distribution


class Prediction(NamedTuple):
    """What a model makes of one observation. Parts that it does not have are None.

    Args:
        memory: What it carries to the next step.
        distribution: A policy's, over actions.
        value: A critic's estimate, or that of a policy's value head.
    """

    memory: PyTree = None
    distribution: Distribution | None = None
    value: Float[Array, ""] | None = None


@runtime_checkable
class Model(Protocol):
    """A policy, a critic or both, as pure functions of one observation."""

    def init(self, key: Array, observation: PyTree, /) -> PyTree:
        """Fresh parameters.

        Args:
            key: A random key.
            observation: An example, for its shapes.
        """

    def initial_memory(self) -> PyTree:
        """The memory at the start of each episode, or None if there is none."""

    def predict(self, params: PyTree, memory: PyTree, observation: PyTree, /) -> Prediction:
        """One step.

        Args:
            params: Like those from `init`.
            memory: From the previous step's prediction, or from `initial_memory`.
            observation: One environment's, at one step.
        """


@dataclass(frozen=True, eq=False)
class Preprocessed:
    """A model that sees each observation through `preprocess`."""

    model: Model
    preprocess: Callable[[PyTree], PyTree]

    def init(self, key: Array, observation: PyTree) -> PyTree:
        return self.model.init(key, self.preprocess(observation))

    def initial_memory(self) -> PyTree:
        return self.model.initial_memory()

    def predict(self, params: PyTree, memory: PyTree, observation: PyTree) -> Prediction:
        return self.model.predict(params, memory, self.preprocess(observation))
