"""An environment bound to its parameters, behind the one way of stepping that rollouts use."""

import copy
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from gymnax.environments.spaces import Discrete
from jaxtyping import Array, PyTree

from jaxpg import checks
from jaxpg.envs import parameters, registry, spaces, trials


class Outcome(NamedTuple):
    observation: PyTree
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    final_observation: PyTree  # before any reset; None unless the step may reset


def _layout(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _holding_both(first: Array, second: Array) -> jax.ShapeDtypeStruct:
    dtype = first.dtype if _is_key(first) else jnp.result_type(first, second)
    return jax.ShapeDtypeStruct(first.shape, dtype)


def _cast(tree: PyTree, like: PyTree) -> PyTree:
    def cast(leaf: Any, like: Any) -> Array:
        return leaf if _is_key(like) else jax.lax.convert_element_type(leaf, like.dtype)

    return jax.tree.map(cast, tree, like)


@contextmanager
def _explained(env: Any, params: Any) -> Iterator[None]:
    """Name the cause of errors that come from deep inside an environment, and do not say it."""
    try:
        yield
    except NotImplementedError as error:
        if str(error):
            raise
        method = traceback.extract_tb(error.__traceback__)[-1].name
        advice = "add it"
        if method == "is_terminated":
            advice = (
                "code for gymnax 0.0.x calls it is_terminal. Rename that, and take the time limit "
                "out of it and out of the flag that step_env returns"
            )
        raise TypeError(f"the environment does not define {method}: {advice}") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if isinstance(error, AttributeError) and error.name == "time":
            raise TypeError(
                "the environment's state has no field time: gymnax compares it with "
                "max_steps_in_episode, so add it and count the steps there"
            ) from error
        if mismatch := parameters.shape_mismatch(env, params):
            raise ValueError(
                f"{mismatch}, and the environment fails with it: give one value, and try several "
                "with jax.vmap or a sweep"
            ) from error
        raise


class Task:
    """An environment bound to its parameters, whose arrays keep one dtype from step to step."""

    def __init__(self, env: Any, params: Any = None) -> None:
        self.env = registry.make(registry.canonical_id(env)) if isinstance(env, str) else env
        if isinstance(self.env, type) or not callable(getattr(self.env, "action_space", None)):
            advice = "gymnax.make returns the pair (env, env_params)"
            if isinstance(self.env, type):
                advice = "pass an instance of the class"
            elif not isinstance(self.env, tuple):
                advice = "it must be written in JAX, with gymnax's reset, step and action_space"
            raise TypeError(
                f"env must be a gymnax id or a gymnax environment, not {env!r:.80}; {advice}"
            )
        self.params = parameters.bound(self.env, params)
        if not hasattr(self.params, "max_steps_in_episode"):
            raise TypeError("env_params must have max_steps_in_episode, so that episodes end")
        if not isinstance(self.limit, jax.core.Tracer):
            checks.count("env_params.max_steps_in_episode", self.limit)
        with _explained(self.env, self.params):
            self.action_space = self.env.action_space(self.params)
        spaces.check_action_space(self.action_space)
        self.discrete = isinstance(self.action_space, Discrete)
        # Wrappers forward `step_env` to what they wrap, so calling it would skip them.
        self._is_plain = (
            isinstance(self.env, Environment)
            and type(self.env).step is Environment.step
            and type(self.env).reset is Environment.reset
            and not {"step", "reset"} & vars(self.env).keys()
        )
        with _explained(self.env, self.params):
            self.shapes = self._find_shapes_with_either_kind_of_key()
        trials.refuse_inherited_limit(self)

    def with_params(self, params: Any) -> "Task":
        """The same task under other parameters, which must change no shape."""
        other = copy.copy(self)
        other.params, other.action_space = params, self.env.action_space(params)
        return other

    def with_limit(self, limit: Any) -> "Task":
        return self.with_params(dataclasses.replace(self.params, max_steps_in_episode=limit))

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or of continuous dimensions."""
        return int(self.action_space.n) if self.discrete else math.prod(self.action_space.shape)

    @property
    def action_shape(self) -> jax.ShapeDtypeStruct:
        """An action as a distribution draws it."""
        if self.discrete:
            return jax.ShapeDtypeStruct((), jnp.int32)
        return jax.ShapeDtypeStruct((self.action_size,), jnp.result_type(float))

    @property
    def action_units(self) -> tuple[Any, Any]:
        """The centre and half-width of each continuous dimension."""
        return spaces.center_and_half_width(self.action_space)

    @property
    def limit(self) -> Any:
        """The environment's step limit. It may be a tracer."""
        return self.params.max_steps_in_episode

    def horizon(self, requested: int | None) -> int:
        """The number of steps that whole episodes are recorded for."""
        if isinstance(self.limit, jax.core.Tracer):
            if requested is None:
                raise ValueError(
                    "env_params.max_steps_in_episode is traced, but it sets array sizes: "
                    "keep it a Python number, or pass horizon="
                )
            return checks.count("horizon", requested)
        limit = int(self.limit)
        horizon = limit if requested is None else checks.count("horizon", requested)
        if horizon > limit:
            raise ValueError(
                f"horizon={horizon} exceeds the environment's limit of {limit} steps; "
                "raise max_steps_in_episode in env_params"
            )
        return horizon

    def _find_shapes_with_either_kind_of_key(self) -> tuple[PyTree, PyTree]:
        """An environment that keeps legacy keys in its state cannot mix typed ones with them."""
        self._as_env_key: Callable[[Array], Array] = lambda key: key
        try:
            return self._find_shapes()
        except (TypeError, ValueError):
            self._as_env_key = jax.random.key_data
            with suppress(TypeError, ValueError):
                return self._find_shapes()
            raise

    def _find_shapes(self) -> tuple[PyTree, PyTree]:
        """The (observation, state) shapes, in dtypes that hold both a reset and a step."""

        def reset_then_step() -> tuple[PyTree, PyTree]:
            first = jax.tree.map(jnp.asarray, self._reset(jax.random.key(0)))
            outcome = self.raw_step(jax.random.key(1), first[1], jnp.zeros_like(self.action_shape))
            for name in "reward", "terminated", "truncated":
                if math.prod(shape := jnp.shape(getattr(outcome, name))) != 1:
                    raise ValueError(f"the environment's {name} must be one value, not {shape}")
            return first, jax.tree.map(jnp.asarray, outcome[:2])

        first, second = jax.eval_shape(reset_then_step)
        if _layout(first) != _layout(second):
            raise ValueError(
                "the environment's (observation, state) must keep one shape, but a reset gives "
                f"{jax.tree.map(jnp.shape, first)} and a step {jax.tree.map(jnp.shape, second)}"
            )
        return jax.tree.map(_holding_both, first, second)

    @cached_property
    def _leaves(self) -> list[tuple[Any, Any]]:
        """Per leaf of an observation: its space, or None if none is declared, and its shape."""
        leaves = jax.tree.leaves_with_path(self.shapes[0])
        try:
            with jax.ensure_compile_time_eval():
                space = self.env.observation_space(self.params)
        except Exception as error:  # floats need none, so it may be missing or out of date
            space = None
            if any(jnp.issubdtype(leaf.dtype, jnp.integer) for _, leaf in leaves):
                raise ValueError(
                    "the environment has integer observations, so it needs a working "
                    "observation_space to say whether they are labels (Discrete) or numbers (Box)"
                ) from error
        return [(spaces.part_at(space, path), leaf) for path, leaf in leaves]

    @property
    def categories(self) -> tuple[int, ...]:
        """Per leaf of an observation: its number of labels if it is `Discrete`, and otherwise 0."""
        return tuple(spaces.categories(*leaf) for leaf in self._leaves)

    @property
    def pixels(self) -> tuple[bool, ...]:
        """Per leaf of an observation: whether it holds bytes that span their range."""
        return tuple(spaces.holds_pixels(*leaf) for leaf in self._leaves)

    @cached_property
    def log_bases(self) -> tuple[Any, ...]:
        """Per leaf of an observation: `spaces.log_bases`."""
        return tuple(spaces.log_bases(*leaf) for leaf in self._leaves)

    @cached_property
    def _gives_final_observation(self) -> bool:
        def final(state: PyTree, action: Array) -> PyTree:
            return self.raw_step(jax.random.key(0), state, action).final_observation

        if self._is_plain:
            return True
        found = jax.eval_shape(final, self.shapes[1], self.action_shape)
        return _layout(found) == _layout(self.shapes[0]) and trials.final_observation_is_right(self)

    def check_final_observation(self) -> None:
        """Raise unless a time limit can be bootstrapped from. `step` relies on it to restart."""
        if not self._gives_final_observation:
            raise ValueError(
                "a2c and ppo bootstrap from info['final_observation'], so the environment's step "
                "must give it, and a wrapper must change it as it changes the observation"
            )

    def cast(self, observation: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        return _cast((observation, state), self.shapes)

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self.cast(*self._reset(key))

    def step(self, key: Array, state: PyTree, action: Array, restart: bool) -> Outcome:
        """One transition. Unless `restart` is set, what follows an episode's end is arbitrary."""
        resets_here = restart and self._is_plain
        if resets_here:
            key, reset_key = jax.random.split(key)
        observation, state, reward, terminated, truncated, final = self.raw_step(key, state, action)
        after = self.cast(observation, state)
        reward = jnp.asarray(reward, jnp.result_type(float)).reshape(())
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))

        def if_ended(then: PyTree, otherwise: PyTree) -> PyTree:
            ended = terminated | truncated
            return jax.tree.map(lambda a, b: jnp.where(ended, a, b), then, otherwise)

        if not restart:
            final = None
        elif resets_here:
            final, after = after[0], if_ended(self.reset(reset_key), after)
        else:
            final = if_ended(_cast(final, self.shapes[0]), after[0])
        return Outcome(after[0], after[1], reward, terminated, truncated, final)

    def to_env(self, action: Array) -> Array:
        """A drawn action as the environment takes it: in its shape, dtype and bounds."""
        space = self.action_space
        if not self.discrete:
            action = jnp.clip(action.reshape(space.shape), space.low, space.high)
        return action.astype(jax.dtypes.canonicalize_dtype(space.dtype))

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        reset = self.env.reset_env if self._is_plain else self.env.reset
        return tuple(reset(self._as_env_key(key), self.params))

    def raw_step(self, key: Array, state: PyTree, action: Array) -> Outcome:
        """One transition, in whatever dtypes the environment gives."""
        arguments = self._as_env_key(key), state, self.to_env(action), self.params
        if self._is_plain:
            observation, state, reward, terminated, _ = self.env.step_env(*arguments)
            truncated = self.env.is_truncated(state, self.params)
            return Outcome(observation, state, reward, terminated, truncated, observation)
        observation, state, reward, *flags, info = self.env.step(*arguments)
        if len(flags) == 1:  # gymnax's legacy wrapper merges the two, and keeps them in `info`
            flags = [info.get("terminated", flags[0]), info.get("truncated", False)]
        final = info.get("final_observation")
        return Outcome(observation, state, reward, flags[0], flags[1], final)


def as_task(env: Any, env_params: Any = None) -> Task:
    return env if isinstance(env, Task) else Task(env, env_params)
