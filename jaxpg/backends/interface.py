"""What a back end is given, and what it offers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, PyTree

from jaxpg.models import Model, Prediction
from jaxpg.streams import Seed

Mask = Bool[Array, "time env"]
# From parameters and one sample, to a number and a pytree of numbers that are only summed.
Objective = Callable[[PyTree, PyTree], tuple[Array, PyTree]]
# From one environment's memory and one sample, to its next memory and some numbers.
Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
# A `Step` that takes parameters first. Its numbers are an `Objective`'s.
SequenceObjective = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, tuple[Array, PyTree]]]


class Playable(Protocol):
    """A model in one environment, which moves from position to position and leaves records.

    A position has the model's next `observation` and `memory`, and says whether it is `alive`.
    Once it is not, its records are zeros.
    """

    @property
    def model(self) -> Model: ...

    @property
    def params(self) -> PyTree: ...

    @property
    def block_steps(self) -> int: ...

    def start(self, seed: Seed) -> Any:
        """The first position."""

    def draws(self, seed: Seed, block: Any) -> PyTree:
        """The randomness of `block_steps` steps, along a first axis."""

    def advance(
        self, draw: PyTree, position: Any, prediction: Prediction, restart: Any = ...
    ) -> tuple[Any, Any]:
        """The next position, and the step's record. `restart` may stand in for `task.restart`."""


class ModelObjective(NamedTuple):
    """An `Objective` in two parts, so that a back end may know a faster way through the model."""

    model: Model
    of_prediction: Callable[..., tuple[Array, PyTree]]  # given the sample's other entries too
    played: PyTree = None  # the distributions that the parameters give on the batch, if known

    def __call__(self, params: PyTree, sample: tuple[PyTree, ...]) -> tuple[Array, PyTree]:
        observation, *others = sample
        return self.of_prediction(self.model.predict(params, None, observation), *others)


class Workload(NamedTuple):
    """What an algorithm will ask for, so that its back end is chosen before anything runs."""

    params: PyTree  # the shapes of the policy's
    make_player: Callable[..., Playable]  # from `params`, and optionally `block_steps`
    make_networks: Callable[[], dict[str, tuple[Model, PyTree]]]  # that learn, with parameters
    num_envs: int
    whole_episodes: bool  # with one discount; otherwise segments, with one per step
    on_policy: bool  # its objective comes with the distributions that were played


@dataclass(frozen=True)
class Backend:
    """Each function gives, up to rounding, what its namesake in `reference` gives."""

    episodes: Callable[..., Any]
    episode_sums: Callable[..., Array]
    segment: Callable[..., tuple[Any, Any]]
    discounted_sums: Callable[..., Array]
    summed_gradient: Callable[..., tuple[PyTree, PyTree]]
    map_steps: Callable[..., Array]
    map_sequences: Callable[..., tuple[PyTree, PyTree]]
    sequence_gradient: Callable[..., tuple[PyTree, PyTree]]
    scan: Callable[..., tuple[Any, Any]]
    run_update: Callable[..., Any]
    # How many it holds activations for, at most, which memory estimates need.
    envs_at_once: int = 2**31
    samples_at_once: int = 2**31
    sequences_at_once: Callable[[int], int] = lambda steps: 2**31
