"""What a suite's adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flax import struct
from jaxtyping import PyTree

from jaxpg.envs.parameters import LIMIT
from jaxpg.envs.variants import variant


@struct.dataclass
class Limit:
    """The `env_params` of a suite that has none of its own."""

    max_steps_in_episode: int


@dataclass(frozen=True, eq=False)
class Suite(ABC):
    """A subclass is an `Environment`. It need not truncate at `max_steps`, and must not restart."""

    env: Any
    params: Any

    base: ClassVar[Any]  # the class of the suite's environments
    limit_field: ClassVar[str] = LIMIT

    @staticmethod
    @abstractmethod
    def ids() -> Iterable[str]: ...

    @staticmethod
    @abstractmethod
    def make(env_id: str) -> Any:
        """The environment, or a pair of it and its parameters."""

    @staticmethod
    @abstractmethod
    def default_params(env: Any) -> Any: ...

    @property
    def max_steps(self) -> Any:
        return getattr(self.params, self.limit_field)

    @abstractmethod
    def pictures(self, states: list[PyTree]) -> Iterator[np.ndarray]:
        """The suite's own, as rows of RGB or RGBA bytes."""


def rewrapped(env: Any, attribute: str, change: Callable[[Any], Any]) -> Any:
    """With each wrapper, and the environment inside, replaced by `change` of it."""
    if attribute in vars(env):
        env = variant(env, **{attribute: rewrapped(getattr(env, attribute), attribute, change)})
    return change(env)
