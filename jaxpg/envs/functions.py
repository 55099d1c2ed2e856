"""An environment from two plain functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, PyTree

from jaxpg.envs.protocol import Environment, TimeStep


@dataclass(frozen=True, eq=False)
class FromFunctions:
    first: Callable[..., Any]
    following: Callable[..., Any]
    action_space: Any
    max_steps: Any
    observation_space: Any

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self.first(key)

    def step(self, key: Array, state: PyTree, action: Array) -> TimeStep:
        results = self.following(key, state, action)
        if isinstance(results, TimeStep):
            return results
        if not (isinstance(results, tuple) and len(results) == 4):
            found = f"{len(results)} values" if isinstance(results, tuple) else "one value"
            raise TypeError(
                f"step must return (observation, state, reward, terminated), but gave {found}"
            )
        return TimeStep(*results)


def from_functions(
    reset: Callable[[Array], tuple[PyTree, PyTree]],
    step: Callable[[Array, PyTree, Array], tuple[PyTree, PyTree, Any, Any]],
    action_space: Any,
    max_steps: int,
    *,
    observation_space: Any = None,
) -> Environment:
    """One environment, which jaxpg batches, limits and restarts.

    Args:
        reset: From a key, to the first `(observation, state)`.
        step: From `(key, state, action)`, to `(observation, state, reward, terminated)`.
        action_space: A `Discrete`, a tuple of them, or a `Box` of floats. gymnax's will do too.
        max_steps: The step at which an episode is truncated.
        observation_space: Needed for integer observations, to tell labels from numbers.

    Example:
        >>> def reset(key):
        ...     return jnp.ones(1), None
        >>> def step(key, state, action):
        ...     return jnp.ones(1), None, action == 2, False
        >>> env = jaxpg.envs.from_functions(reset, step, jaxpg.envs.Discrete(3), max_steps=5)
        >>> algo = jaxpg.reinforce(env)
        >>> state, _ = algo.train(algo.init(jax.random.key(0)), 20)
        >>> print(algo.distribution(state, jnp.ones(1)).mode())
        2
    """
    for name, function in ("reset", reset), ("step", step):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r:.60}")
    return FromFunctions(reset, step, action_space, max_steps, observation_space)
