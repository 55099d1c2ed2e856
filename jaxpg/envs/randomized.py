"""Domain randomisation: each episode draws its own parameters, and keeps them in its state."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PyTree

from jaxpg.envs import ranges
from jaxpg.envs.protocol import SelfRestarting, TimeStep
from jaxpg.envs.task import Task, layout

# Folded into the reset's key. Splitting that would change the episodes of a range of one value.
_DRAWS = 2**32 - 1


class DrawnState(NamedTuple):
    state: PyTree
    drawn: dict[str, Array]


class _Draws(NamedTuple):
    """Only what varies is drawn and stored. The other parameters stay constants."""

    draw: Callable[[Array], dict[str, Array]]
    params_with: Callable[[dict[str, Array]], Any]


def _from_function(function: Callable[..., Any], task: Task) -> _Draws:
    named, structure = jax.tree.flatten_with_path(task.params)
    nominal = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in named}

    def draw(key: Array) -> dict[str, Array]:
        params = function(key, task.params)
        if layout(params)[0] != structure:
            raise TypeError(
                "randomize must return env_params, with new values in fields that are not static, "
                f"but gave another {type(params).__name__}"
            )
        pairs = zip(nominal.items(), jax.tree.leaves(params), strict=True)
        changed = {name: new for (name, old), new in pairs if new is not old}
        if task.limit_field in changed:
            _refuse_another_limit(function, task)
            del changed[task.limit_field]
        return changed

    if jax.tree_util.treedef_is_leaf(structure):
        raise TypeError("for a function to draw env_params, they must be a flax.struct.dataclass")
    return _Draws(draw, lambda drawn: jax.tree.unflatten(structure, (nominal | drawn).values()))


def _refuse_another_limit(function: Callable[..., Any], task: Task) -> None:
    """A jitted function returns a new array for the limit, even if it leaves it alone."""
    with jax.ensure_compile_time_eval():
        keys = jax.random.split(jax.random.key(0), 16)
        limits = jax.vmap(lambda key: getattr(function(key, task.params), task.limit_field))(keys)
        differs = (limits != task.max_steps).any()
    if not isinstance(differs, jax.core.Tracer) and differs:
        raise ranges.limit_refusal(task.limit_field)


@dataclasses.dataclass(frozen=True, eq=False)
class _Randomized:
    task: Task
    draws: _Draws

    action_space = property(lambda self: self.task.action_space)
    observation_space = property(lambda self: self.task.environment.observation_space)
    max_steps = property(lambda self: self.task.max_steps)

    def task_with(self, drawn: dict[str, Array]) -> Task:
        return self.task.under(self.draws.params_with(drawn))

    def reset(self, key: Array) -> tuple[PyTree, DrawnState]:
        drawn = self.draws.draw(jax.random.fold_in(key, _DRAWS))
        observation, state = self.task_with(drawn).reset(key)
        return observation, DrawnState(state, drawn)

    def step(self, key: Array, state: DrawnState, action: Array) -> TimeStep:
        task = self.task_with(state.drawn)
        if isinstance(task.environment, SelfRestarting):  # under the old draws, so that is dropped
            step, final = task.step_and_restart(key, state.state, action)
            step = step._replace(observation=final)
        else:
            step = task.step(key, state.state, action)
        return step._replace(state=state._replace(state=step.state))


class RandomizedTask(Task):
    def __init__(self, task: Task, randomize: Any) -> None:
        if not dataclasses.is_dataclass(task.params):
            raise ValueError(
                "randomize draws env_params, and this environment has none: draw its physics in "
                "its reset, and keep them in its state"
            )
        self._nominal, self.limit_field, self.suite = task, task.limit_field, task.suite
        self.ranges: dict[str, ranges.Range] = {}
        if isinstance(randomize, Mapping):
            self.ranges = ranges.checked(task.params, randomize, task.limit_field)
            draws = _Draws(
                lambda key: ranges.draw(key, self.ranges),
                lambda drawn: dataclasses.replace(task.params, **drawn),
            )
        elif callable(randomize):
            draws = _from_function(randomize, task)
        else:
            raise TypeError(
                'randomize must be a dict like {"gravity": (5, 15)}, or a function from '
                f"(key, env_params) to env_params, not {randomize!r:.60}"
            )
        self.nominal_with = (environment := _Randomized(task, draws)).task_with
        try:
            super().__init__(lambda _: environment, task.env, task.params, task.default_params)
        except TypeError as error:
            if not (isinstance(error, jax.errors.JAXTypeError) or "Tracer" in str(error)):
                raise
            raise TypeError(
                "randomize draws a parameter that the environment uses as a size or in a Python "
                f"condition, so it cannot differ between episodes ({error})"
            ) from error

    def env_arguments(self, key: Array, state: PyTree, action: Array) -> tuple[Any, PyTree, Array]:
        return key, state, action  # which is clipped further in, to the episode's own bounds

    def check_restarts(self) -> None:
        self._nominal.check_restarts()

    def pictures(self, states: list[PyTree]) -> Iterator[Any]:
        return self._nominal.pictures([x.state for x in states])
