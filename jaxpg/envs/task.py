"""An environment as rollouts use it: checked, steady in its dtypes, and able to restart."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg import checks
from jaxpg.envs import spaces
from jaxpg.envs.protocol import NO_LIMIT, Environment, SelfRestarting, TimeStep
from jaxpg.envs.time_limit import countable
from jaxpg.masks import mask_leaves

_HORIZON_WITHOUT_LIMIT = 10_000


def layout(tree: PyTree) -> Any:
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


def _where(flag: Any, then: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), then, otherwise)


def if_ended(step: TimeStep, then: PyTree, otherwise: PyTree) -> PyTree:
    return _where(jnp.logical_or(step.terminated, step.truncated), then, otherwise)


def restart(ended: Array, reset: Callable[[Any], PyTree], key: Any, otherwise: PyTree) -> PyTree:
    return _where(ended, reset(key), otherwise)


class Task:
    """A user's `env` under `params`. `adapt(params)` must give an environment that truncates."""

    limit_field = ""  # of the parameters, if they hold the step limit
    suite: str | None = None  # other than gymnax

    def __init__(
        self,
        adapt: Callable[[Any], Environment],
        env: Any,
        params: Any = None,
        default_params: Any = None,
    ) -> None:
        self.env, self.params, self.default_params = env, params, default_params
        self._adapt, self.environment = adapt, adapt(params)
        self.limit_name = f"env_params.{self.limit_field}" if self.limit_field else "max_steps"
        if not isinstance(self.max_steps, jax.core.Tracer):
            checks.count(self.limit_name, self.max_steps)
        self.action_space: Any = self.environment.action_space
        spaces.check_action_space(self.action_space)
        self.discrete = not isinstance(self.action_space, spaces.Box)
        is_multi_discrete = isinstance(self.action_space, tuple)
        self.parts = tuple(int(x.n) for x in self.action_space) if is_multi_discrete else ()
        self.observation_shape, self.state_shape = self._find_shapes_with_either_kind_of_key()

    def under(self, params: Any) -> Self:
        """The same task with other parameters, which must change no shape."""
        other = copy.copy(self)
        other.environment = self._adapt(params)
        other.action_space = other.environment.action_space
        return other

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        first = tuple(self.environment.reset(self._as_env_key(key)))
        return _cast(first, (self.observation_shape, self.state_shape))

    def step(self, key: Array, state: PyTree, action: Array) -> TimeStep:
        """One transition. What follows an episode's end is arbitrary."""
        return self._steadied(self.environment.step(*self.env_arguments(key, state, action)))

    def step_and_restart(
        self, key: Array, state: PyTree, action: Array, restart: Callable[..., PyTree] = restart
    ) -> tuple[TimeStep, PyTree]:
        """The transition, with a new episode's start if one ended; and the observation before."""
        if isinstance(self.environment, SelfRestarting):
            raw, final = self.environment.step_and_restart(*self.env_arguments(key, state, action))
            step = self._steadied(raw)
            if layout(final) != layout(step.observation):  # `check_restarts` refuses to bootstrap
                return step, step.observation
            return step, if_ended(step, _cast(final, self.observation_shape), step.observation)
        step_key, reset_key = jax.random.split(key)
        step = self.step(step_key, state, action)
        ended = jnp.logical_or(step.terminated, step.truncated)
        observation, state = restart(ended, self.reset, reset_key, step[:2])
        return step._replace(observation=observation, state=state), step.observation

    def pictures(self, states: list[PyTree]) -> Iterator[Any]:
        """Those of its `suite`."""
        raise NotImplementedError

    def check_restarts(self) -> None:
        """Raise unless `step_and_restart` gives the true final observation."""

    def env_arguments(self, key: Array, state: PyTree, action: Array) -> tuple[Any, PyTree, Array]:
        return self._as_env_key(key), state, self.env_action(action)

    def env_action(self, action: Array) -> Array:
        """A drawn action as the environment takes it: in its shape, dtype and bounds."""
        space = self.action_space[0] if self.parts else self.action_space
        if not self.discrete:
            action = jnp.clip(action.reshape(space.shape), space.low, space.high)
        return action.astype(jax.dtypes.canonicalize_dtype(space.dtype))

    def _steadied(self, step: TimeStep) -> TimeStep:
        return TimeStep(
            _cast(step.observation, self.observation_shape),
            _cast(step.state, self.state_shape),
            jnp.asarray(step.reward, jnp.result_type(float)).reshape(()),
            jnp.asarray(step.terminated, bool).reshape(()),
            jnp.asarray(step.truncated, bool).reshape(()),
        )

    @property
    def action_size(self) -> int:
        """The number of logits, or of continuous dimensions."""
        if self.parts:
            return sum(self.parts)
        return int(self.action_space.n) if self.discrete else math.prod(self.action_space.shape)

    @property
    def action_shape(self) -> jax.ShapeDtypeStruct:
        """An action as a distribution draws it."""
        if self.discrete:
            return jax.ShapeDtypeStruct((len(self.parts),) if self.parts else (), jnp.int32)
        return jax.ShapeDtypeStruct((self.action_size,), jnp.result_type(float))

    @property
    def max_steps(self) -> Any:
        """It may be a tracer."""
        return countable(self.environment.max_steps)

    def horizon(self, requested: int | None) -> int:
        """The number of steps that whole episodes are recorded for."""
        if isinstance(self.max_steps, jax.core.Tracer):
            if requested is None:
                raise ValueError(
                    f"{self.limit_name} is traced, but it sets array sizes: "
                    "keep it a Python number, or pass horizon="
                )
            return checks.count("horizon", requested)
        limit = int(self.max_steps)
        usual = _HORIZON_WITHOUT_LIMIT if limit == NO_LIMIT else limit
        horizon = usual if requested is None else checks.count("horizon", requested)
        if horizon > limit:
            raise ValueError(
                f"horizon={horizon} exceeds the environment's limit of {limit} steps; "
                f"raise {self.limit_name}"
            )
        return horizon

    @cached_property
    def encodings(self) -> spaces.Encodings:
        space, cause, shapes = None, None, self.observation_shape
        try:
            with jax.ensure_compile_time_eval():
                space = getattr(self.environment, "observation_space")  # noqa: B009
        except Exception as error:  # floats need none, so it may be missing or out of date
            cause = error
        leaves = zip(jax.tree.leaves(shapes), mask_leaves(shapes), strict=True)
        has_integers = any(jnp.issubdtype(x.dtype, jnp.integer) and not m for x, m in leaves)
        if space is None and has_integers and not self.suite:
            raise ValueError(
                "the environment has integer observations, so it needs a working "
                "observation_space to say whether they are labels (Discrete) or numbers (Box)"
            ) from cause
        return spaces.encodings(space, shapes)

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
            first = tuple(self.environment.reset(self._as_env_key(jax.random.key(0))))
            first, action = jax.tree.map(jnp.asarray, first), jnp.zeros_like(self.action_shape)
            step = self.environment.step(*self.env_arguments(jax.random.key(1), first[1], action))
            for name in "reward", "terminated", "truncated":
                if math.prod(shape := jnp.shape(getattr(step, name))) != 1:
                    raise ValueError(f"the environment's {name} must be one value, not {shape}")
            return first, jax.tree.map(jnp.asarray, step[:2])

        first, second = jax.eval_shape(reset_then_step)
        if layout(first) != layout(second):
            raise ValueError(
                "the environment's (observation, state) must keep one shape, but a reset gives "
                f"{jax.tree.map(jnp.shape, first)} and a step {jax.tree.map(jnp.shape, second)}"
            )
        return jax.tree.map(_holding_both, first, second)
