"""Plays a few steps of an environment, to find the mistakes that its shapes cannot show."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.envs import parameters, spaces
from jaxpg.envs.gymnax import placeholder
from jaxpg.envs.task import Task, layout

_ENVS = 16
_STEPS = 200


def _run(trial: Callable[[Task, Array], Array], task: Task) -> Any:
    """`trial(task, key)` for several keys, computed now, also under `jit`.

    Traced parameters give way to the defaults. None if the environment itself holds tracers.
    """

    def trials(params: Any) -> Array:
        keys = jax.random.split(jax.random.key(0), _ENVS)
        return jax.vmap(partial(trial, task.under(params)))(keys)

    for params in task.params, task.default_params or task.params:
        function = partial(trials, params)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.make_jaxpr(function)().consts):
            with jax.core.eval_context():
                return jax.device_get(jax.jit(function)())
    return None


def _random_action(task: Task, key: Array) -> Array:
    if task.discrete:
        return jax.random.randint(
            key, task.action_shape.shape, 0, jnp.array(task.parts or task.action_size)
        )
    center, half_width = map(jnp.asarray, spaces.center_and_half_width(task.action_space))
    return center + half_width * jax.random.normal(key, center.shape)


def refuse_inherited_limit(task: Task) -> None:
    """Raise if episodes would be cut after one step only because nobody set a limit."""

    def is_cut_at_once(task: Task, key: Array) -> Any:
        reset_key, action_key, key = jax.random.split(key, 3)
        step = task.step(key, task.reset(reset_key)[1], _random_action(task, action_key))
        return jnp.logical_and(step.truncated, jnp.logical_not(step.terminated))

    if placeholder.is_inherited(task.env, task.params):
        cut = _run(is_cut_at_once, task)
        if cut is None or cut.any():
            raise ValueError(
                "env_params.max_steps_in_episode is 1, which gymnax's EnvParams only has as a "
                "placeholder, so every episode would be cut after one step: declare the limit in "
                "the parameters' class, or give it, as in env_params={'max_steps_in_episode': 500}"
            )


def _agree(first: PyTree, second: PyTree) -> Array:
    def close(a: Array, b: Array) -> Array:
        return jnp.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, first, second))).all()


def _final_observation(task: Any, key: Array, state: PyTree, action: Array) -> PyTree:
    return task.environment.step_and_restart(*task.env_arguments(key, state, action))[1]


def final_observation_is_right(task: Task) -> bool:
    """Whether `info["final_observation"]` is the observation that a step gives if it goes on."""

    def holds(task: Any, key: Array) -> Array:
        # Some environments fill it in only when an episode ends, which a limit of zero forces.
        ending, params = task, task.environment.params
        if dataclasses.is_dataclass(params):
            limits = jnp.maximum(task.max_steps, 2), 0
            task, ending = (task.under(parameters.with_limit(params, x)) for x in limits)

        def check_step(state: PyTree, key: Array) -> tuple[PyTree, Array]:
            action_key, key = jax.random.split(key)
            arguments = key, state, _random_action(task, action_key)
            step = task.step(*arguments)
            finals = (_final_observation(x, *arguments) for x in (task, ending))
            going_on, cut = (_agree(final, step.observation) for final in finals)
            return step.state, step.terminated | step.truncated | going_on | cut

        keys = jax.random.split(key, 1 + _STEPS)
        return lax.scan(check_step, task.reset(keys[0])[1], keys[1:])[1]

    example = jax.eval_shape(jax.random.key, 0), task.state_shape, task.action_shape
    found = jax.eval_shape(partial(_final_observation, task), *example)
    if layout(found) != layout(task.observation_shape):
        return False
    verdicts = _run(holds, task)
    return verdicts is None or bool(verdicts.all())
