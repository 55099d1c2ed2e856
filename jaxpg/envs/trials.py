"""Plays a few steps of an environment, to find the mistakes that its shapes cannot show."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.envs import parameters

_ENVS = 16
_STEPS = 200


def _run(trial: Callable[[Any, Array], Array], task: Any) -> Any:
    """`trial(task, key)` for several keys, computed now, also under `jit`.

    Traced parameters give way to the defaults. None if the environment itself holds tracers.
    """

    def trials(params: Any) -> Array:
        keys = jax.random.split(jax.random.key(0), _ENVS)
        return jax.vmap(partial(trial, task.with_params(params)))(keys)

    for params in task.params, getattr(task.env, "default_params", task.params):
        function = partial(trials, params)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.make_jaxpr(function)().consts):
            with jax.core.eval_context():
                return jax.device_get(jax.jit(function)())
    return None


def _random_step(task: Any, key: Array, state: PyTree) -> Any:
    action_key, key = jax.random.split(key)
    if task.discrete:
        action = jax.random.randint(action_key, (), 0, task.action_size)
    else:
        center, half_width = map(jnp.asarray, task.action_units)
        action = center + half_width * jax.random.normal(action_key, center.shape)
    return task.raw_step(key, state, action)


def refuse_inherited_limit(task: Any) -> None:
    """Raise if episodes would be cut after one step only because nobody set a limit."""

    def ends_at_once(task: Any, key: Array) -> Array:
        reset_key, key = jax.random.split(key)
        return _random_step(task, key, task.reset(reset_key)[1]).terminated

    if parameters.limit_is_inherited(task.env, task.params):
        ended = _run(ends_at_once, task)
        if ended is None or not ended.all():
            raise ValueError(
                "env_params.max_steps_in_episode is 1, which gymnax's EnvParams only has as a "
                "placeholder, so every episode would be cut after one step: declare the limit in "
                "the parameters' class, or give it, as in env_params={'max_steps_in_episode': 500}"
            )


def _agree(first: PyTree, second: PyTree) -> Array:
    def close(a: Array, b: Array) -> Array:
        return jnp.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, first, second))).all()


def final_observation_is_right(task: Any) -> bool:
    """Whether `info["final_observation"]` is the observation that a step gives if it goes on."""

    def holds(task: Any, key: Array) -> Array:
        # Some environments fill it in only when an episode ends, which a limit of zero forces.
        ending = task
        if dataclasses.is_dataclass(task.params):
            task = task.with_limit(jnp.maximum(task.limit, 2))
            ending = task.with_limit(0)

        def step(state: PyTree, key: Array) -> tuple[PyTree, Array]:
            going_on, cut = (_random_step(x, key, state) for x in (task, ending))
            found = [_agree(x.final_observation, going_on.observation) for x in (going_on, cut)]
            verdict = jnp.any(going_on.terminated | going_on.truncated) | found[0] | found[1]
            return task.cast(going_on.observation, going_on.state)[1], verdict

        keys = jax.random.split(key, 1 + _STEPS)
        return lax.scan(step, task.reset(keys[0])[1], keys[1:])[1]

    verdicts = _run(holds, task)
    return verdicts is None or bool(verdicts.all())
