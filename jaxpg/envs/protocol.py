"""What jaxpg needs of an environment. Each suite gets here through an adapter."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, ArrayLike, PyTree

LONGEST = 2**31 - 2  # steps that an episode can count, with one to spare
# Stands in where an environment states no limit, so that an evaluation always ends.
NO_LIMIT = 1_000_000


class TimeStep(NamedTuple):
    """What one step leads to.

    Args:
        observation: What the policy sees next.
        state: What the next step starts from: any pytree that keeps its shapes.
        reward: One number.
        terminated: The episode has ended, and nothing more could be earned.
        truncated: The episode was cut short, so a critic's value stands in for the rest.
    """

    observation: PyTree
    state: PyTree
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False


class Environment(Protocol):
    """One environment, as pure functions. jaxpg batches it, limits it and restarts it.

    It may also have an `observation_space`: a space, or a pytree of them like the observation.
    Integer observations need one, to tell labels (`Discrete`) from numbers (`Box`).
    """

    @property
    def action_space(self) -> Any:
        """A `Discrete`, a tuple of them, or a `Box` of floats."""

    @property
    def max_steps(self) -> Any:
        """The step at which an episode is truncated."""

    def reset(self, key: Array, /) -> tuple[PyTree, PyTree]:
        """The first observation and state of an episode.

        Args:
            key: A random key.
        """

    def step(self, key: Array, state: PyTree, action: Array, /) -> TimeStep:
        """One transition. What steps after an episode's end give is ignored.

        Args:
            key: A random key.
            state: From `reset`, or from the previous step.
            action: In the shape, dtype and bounds of `action_space`.
        """


@runtime_checkable
class SelfRestarting(Protocol):
    """An environment that begins its next episode itself, and may carry state over to it."""

    def step_and_restart(
        self, key: Array, state: PyTree, action: Array, /
    ) -> tuple[TimeStep, PyTree]:
        """The transition, with a new episode's start if one ended; and the observation before."""
