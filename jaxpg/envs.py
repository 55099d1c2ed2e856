"""One view of any gymnax environment: built in, wrapped, or a user's own."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jaxtyping import Array, PyTree

from jaxpg import checks


class Outcome(NamedTuple):
    observation: PyTree
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    final_observation: PyTree  # before any reset; None unless the step may reset


def canonical_id(name: str) -> str:
    """The registered gymnax id that `name` spells, in any letter case."""
    return checks.choice("environment", name, gymnax.registered_envs)


@cache
def _make(env_id: str) -> Any:
    # gymnax caches its traces by environment object, so one object serves every caller. It may
    # be first asked for inside `jit`, whose tracers it must not keep.
    with jax.core.eval_context():
        return gymnax.make(env_id)[0]


def _layout(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _common_dtype(first: Array, second: Array) -> Any:
    return first.dtype if _is_key(first) else jnp.result_type(first, second)


def _cast(tree: PyTree, like: PyTree) -> PyTree:
    def cast(leaf: Any, like: Any) -> Array:
        return leaf if _is_key(like) else jax.lax.convert_element_type(leaf, like.dtype)

    return jax.tree.map(cast, tree, like)


def _like_default(name: str, value: Any, default: Any) -> Any:
    """A parameter as it was typed, in the form that the environment's own default has."""
    if isinstance(value, list | tuple):
        return value if isinstance(default, list | tuple) else jnp.asarray(value)
    if not isinstance(value, str | int | float) or not isinstance(default, int | float):
        return value
    if isinstance(default, bool):
        return checks.flag(name, value)
    number = checks.number(name, value)
    return int(number) if isinstance(default, int) and number.is_integer() else number


def changed(params: Any, changes: Mapping[str, Any]) -> Any:
    """An environment's parameters, with some fields set to values as people type them."""
    for spelling, value in changes.items():
        names = [field.name for field in dataclasses.fields(params)]
        name = checks.choice("env_params field", spelling, names)
        value = _like_default(f"env_params.{name}", value, getattr(params, name))
        params = dataclasses.replace(params, **{name: value})
    return params


def _bound_params(env: Any, given: Any) -> Any:
    """The environment's parameters, from None, a dict of changes, or the parameters themselves."""
    default = getattr(env, "default_params", None)
    if given is None or not dataclasses.is_dataclass(default):
        return default if given is None else given
    if isinstance(given, Mapping):
        return changed(default, given)
    names = [field.name for field in dataclasses.fields(default)]
    if missing := [name for name in names if not hasattr(given, name)]:
        raise TypeError(
            f"env_params must be this environment's parameters, or a dict of fields to change, "
            f"but {given!r:.60} has no {missing[0]}"
        )
    return given


def _subspace(space: Any, path: tuple[Any, ...]) -> Any:
    """The part of an observation space that describes the leaf at a pytree path."""
    for entry in path:
        name = jax.tree_util.keystr((entry,), simple=True)
        if isinstance(space, spaces.Dict):
            space = {str(key): part for key, part in space.spaces.items()}.get(name)
        elif isinstance(space, spaces.Tuple) and name.isdigit():
            space = space.spaces[int(name)]
        else:
            return None
    return space


class Task:
    """An environment bound to its parameters, whose arrays keep one dtype from step to step."""

    def __init__(self, env: Any, params: Any = None) -> None:
        self.env = _make(canonical_id(env)) if isinstance(env, str) else env
        if isinstance(self.env, type) or not callable(getattr(self.env, "action_space", None)):
            raise TypeError(
                f"env must be a gymnax id or a gymnax environment, not {env!r:.80}; "
                "gymnax.make returns the pair (env, env_params)"
            )
        self.params = _bound_params(self.env, params)
        if not hasattr(self.params, "max_steps_in_episode"):
            raise TypeError("env_params must have max_steps_in_episode, so that episodes end")
        if not isinstance(self.limit, jax.core.Tracer):
            checks.count("env_params.max_steps_in_episode", self.limit)
        self.action_space = self.env.action_space(self.params)
        if not isinstance(self.action_space, spaces.Discrete | spaces.Box):
            raise ValueError(
                f"unsupported action space {type(self.action_space).__name__}: "
                "jaxpg handles Discrete and Box"
            )
        self.discrete = isinstance(self.action_space, spaces.Discrete)
        if not self.discrete and not jnp.issubdtype(self.action_space.dtype, jnp.floating):
            raise ValueError("unsupported action space: a Box must hold floats; use Discrete")
        # Wrappers forward `step_env` to what they wrap, so calling it would skip them.
        self._is_plain = (
            isinstance(self.env, Environment)
            and type(self.env).step is Environment.step
            and type(self.env).reset is Environment.reset
            and not {"step", "reset"} & vars(self.env).keys()
        )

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

    @cached_property
    def shapes(self) -> tuple[PyTree, PyTree]:
        """The (observation, state) shapes, in dtypes that hold both a reset and a step."""

        def reset_then_step() -> tuple[PyTree, PyTree]:
            first = jax.tree.map(jnp.asarray, self._reset(jax.random.key(0)))
            action = jnp.zeros_like(self.action_shape)
            outcome = self._step(jax.random.key(1), first[1], action)
            second = jax.tree.map(jnp.asarray, outcome[:2])
            if jnp.size(outcome.reward) != 1:
                shape = jnp.shape(outcome.reward)
                raise ValueError(f"the environment's reward must be one number, not shape {shape}")
            if _layout(first) != _layout(second):
                raise ValueError(
                    "the environment's (observation, state) must keep one shape, but a reset gives "
                    f"{jax.tree.map(jnp.shape, first)} and a step {jax.tree.map(jnp.shape, second)}"
                )
            return jax.tree.map(lambda a, b: jnp.zeros_like(a, _common_dtype(a, b)), first, second)

        return jax.eval_shape(reset_then_step)

    @cached_property
    def categories(self) -> tuple[int, ...]:
        """Per leaf of an observation: its number of labels if it is `Discrete`, and otherwise 0."""

        def size(path: tuple[Any, ...], leaf: Any) -> int:
            if not jnp.issubdtype(leaf.dtype, jnp.integer):
                return 0
            try:
                space = _subspace(self.env.observation_space(self.params), path)
            except NotImplementedError as error:
                raise ValueError(
                    "the environment has integer observations, so it needs an observation_space "
                    "to say whether they are labels (Discrete) or numbers (Box)"
                ) from error
            return int(space.n) if isinstance(space, spaces.Discrete) else 0

        return tuple(size(*entry) for entry in jax.tree.leaves_with_path(self.shapes[0]))

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return _cast(self._reset(key), self.shapes)

    def step(self, key: Array, state: PyTree, action: Array, restart: bool) -> Outcome:
        """One transition. Unless `restart` is set, what follows an episode's end is arbitrary."""
        resets_here = restart and self._is_plain
        if resets_here:
            key, reset_key = jax.random.split(key)
        observation, state, reward, terminated, truncated, final = self._step(key, state, action)
        after = _cast((observation, state), self.shapes)
        reward = jnp.asarray(reward, jnp.result_type(float)).reshape(())
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))

        def if_ended(then: PyTree, otherwise: PyTree) -> PyTree:
            ended = terminated | truncated
            return jax.tree.map(lambda a, b: jnp.where(ended, a, b), then, otherwise)

        if not restart:
            final = None
        elif resets_here:
            final, after = after[0], if_ended(self.reset(reset_key), after)
        elif final is None or _layout(final) != _layout(after[0]):
            raise ValueError(
                "a2c and ppo bootstrap from info['final_observation'], so the environment's step "
                "must give it, and a wrapper must change it as it changes the observation"
            )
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
        return tuple((self.env.reset_env if self._is_plain else self.env.reset)(key, self.params))

    def _step(self, key: Array, state: PyTree, action: Array) -> Outcome:
        arguments = key, state, self.to_env(action), self.params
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
