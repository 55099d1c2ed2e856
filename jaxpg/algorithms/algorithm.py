"""Turns an algorithm's one update into its public, compiled, sharded functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from jaxpg import checks, rollout, streams
from jaxpg.algorithms import footprint, learning, normalizers, transfer
from jaxpg.algorithms.initial import initial_state
from jaxpg.algorithms.metrics import Metrics
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.models import Model

# It handles one device's environments. The state's key and counters are looked after for it.
Update = Callable[[Any, State, Array], tuple[State, Metrics]]

_WHOLE = PartitionSpec()


def _local_step(parts: Parts, update: Update, state: State) -> tuple[State, Metrics]:
    key, update_key = jax.random.split(state.key)
    before = state.replace(key=None)

    def guarded_update() -> tuple[State, Metrics]:
        after, metrics = update(parts, before, update_key)
        after = learning.commit_if_finite(before, after, ~metrics.skipped)
        steps = before.env_steps + metrics.env_steps
        return after.replace(updates=before.updates + 1, env_steps=steps), metrics

    after, metrics = parts.backend.run_update(guarded_update, parts.sharding.local_envs)
    return after.replace(key=key), metrics


class Algorithm:
    """What `reinforce`, `a2c` and `ppo` return: pure, compiled functions of a `State`.

    Attributes:
        name: "reinforce", "a2c" or "ppo".
        options: Every option, with its default filled in.
        backend: The pair (name, reason): which back end was taken, and why.
        env, env_params: The environment, and its parameters if it has any. Draws start from those.
        policy, critic: The networks, whose variables are `state.params` and `state.critic_params`.
            With a shared trunk, the critic is None.
        batch_bytes: About the memory that one update needs.
        batch_steps: The most steps that one update plays.
        unused_options: Those whose values make no difference here.

    Example:
        >>> algo = jaxpg.reinforce("CartPole-v1", num_envs=8)
        >>> state, metrics = algo.step(algo.init(jax.random.key(0)))
        >>> algo.evaluate(state, jax.random.key(1), num_episodes=5).shape
        (5,)
        >>> algo.distribution(state, jnp.zeros(4)).probs().shape
        (2,)
    """

    def __init__(self, name: str, parts: Parts, update: Update, steps: int) -> None:
        """An update plays at most `steps` steps in each environment."""
        self.name, self.options, self.backend = name, parts.options, parts.choice
        self.task, self.env, self.env_params = parts.task, parts.task.env, parts.task.params
        self.policy, self.critic = parts.policy.network, parts.critic and parts.critic.network
        self.batch_bytes = footprint.check_update(parts, steps)
        self.batch_steps = parts.options.num_envs * steps
        self.unused_options = parts.unused_options

        self._parts = parts
        everything: dict[str, Any] = dict.fromkeys(State.__dataclass_fields__, _WHOLE)
        split = PartitionSpec(parts.sharding.axis_name)
        self._specs = State(**everything).replace(actors=split, made_with=parts.made_with)
        # Compiled apart, so that it is traced once, however many lengths `train` is called with.
        self._local_step = jax.jit(partial(_local_step, parts, update))
        # Each method becomes one object for good, which JAX's caches can recognise.
        vars(self).update(
            init=jax.jit(self.init),
            step=jax.jit(self.step),
            train=self.train,
            _train=jax.jit(self._train, static_argnums=1),
            evaluate=self.evaluate,
            _evaluate=jax.jit(self._evaluate, static_argnums=(2, 3)),
            act=jax.jit(self.act, static_argnames="greedy"),
            distribution=jax.jit(self.distribution),
        )

    def __repr__(self) -> str:
        return f"Algorithm(name={self.name!r}, options={self.options}, backend={self.backend})"

    def init(self, key: Array, params: PyTree = None, *, start_from: State | None = None) -> State:
        """The state before any training.

        Args:
            key: A random key, typed or legacy.
            params: The policy's weights, unless observations are normalised. Default: fresh ones.
            start_from: A state whose policy, critic and statistics are taken over, with a fresh
                optimiser, key and counters.
        """
        learned = transfer.learned_fields(self._parts, params, start_from)
        start = self._parts.sharding.on_each_device(
            partial(initial_state, self._parts), (_WHOLE, _WHOLE), self._specs
        )
        return start(streams.typed(key), learned)

    def step(self, state: State) -> tuple[State, Metrics]:
        """One update: play a batch, and learn from it.

        Args:
            state: From `init`, or from an earlier update. It stays valid.
        """
        return self._on_each_device(self._local_step, state, (self._specs, _WHOLE))

    def train(self, state: State, num_updates: int) -> tuple[State, Metrics]:
        """Many updates in one compiled loop. The metrics gain a leading axis.

        Args:
            state: As for `step`.
            num_updates: How many. Each new count compiles again.
        """
        return self._train(state, checks.count("num_updates", num_updates))

    def evaluate(
        self, state: State, key: Array, num_episodes: int = 100, greedy: bool = False
    ) -> Float[Array, " episode"]:
        """The undiscounted returns of fresh episodes, played to the environment's own limit.

        Args:
            state: Whose policy plays.
            key: A random key.
            num_episodes: How many. Each new count compiles again.
            greedy: Take each distribution's mode, and not a sample.
        """
        return self._evaluate(state, key, checks.count("num_episodes", num_episodes), greedy)

    def initial_memory(self) -> PyTree:
        """The policy's memory at the start of an episode. It is empty if the policy has none."""
        memory = self._parts.policy.model.initial_memory()
        return () if memory is None else memory

    def act(
        self,
        state: State,
        key: Array,
        observation: PyTree,
        greedy: bool = False,
        *,
        memory: PyTree = None,
    ) -> Any:
        """One action, in the shape and bounds that the environment takes.

        Args:
            state: Whose policy acts.
            key: A random key.
            observation: One environment's. Use `jax.vmap` for a batch.
            greedy: Take the distribution's mode, and not a sample.
            memory: From `initial_memory`, or from the previous step. A recurrent policy needs it.

        Returns:
            The action, or the pair (action, memory) if `memory` is given.
        """
        choices, later = self._predict(state, observation, memory)
        action = self.task.env_action(
            choices.mode() if greedy else choices.sample(streams.typed(key))
        )
        return action if memory is None else (action, later)

    def distribution(self, state: State, observation: PyTree, *, memory: PyTree = None) -> Any:
        """The policy's distribution over actions, behind any normalisation of observations.

        Args:
            state, observation, memory: As for `act`.

        Returns:
            The distribution, or the pair (distribution, memory) if `memory` is given.
        """
        choices, later = self._predict(state, observation, memory)
        return choices if memory is None else (choices, later)

    def _predict(self, state: State, observation: PyTree, memory: PyTree) -> tuple[Any, PyTree]:
        observation = transfer.shaped_like("observation", observation, self.task.observation_shape)
        policy = self._policy_of(transfer.adopted(self._parts, state))
        if (first := jax.eval_shape(policy.initial_memory)) is None:
            return policy.predict(state.params, None, observation).distribution, memory
        if memory is None:
            raise ValueError(
                "this policy has memory: start from memory = algo.initial_memory(), and then call "
                "action, memory = algo.act(state, key, observation, memory=memory)"
            )
        prediction = policy.predict(
            state.params, transfer.shaped_like("memory", memory, first), observation
        )
        return prediction.distribution, prediction.memory

    def _policy_of(self, state: State) -> Model:
        model = self._parts.policy.model
        return normalizers.with_normalized_observations(model, state.observation_stats)

    def _on_each_device(self, function: Any, state: State, outputs: Any, *args: Any) -> Any:
        inputs = self._specs, *[_WHOLE] * len(args)
        mapped = self._parts.sharding.on_each_device(function, inputs, outputs)
        return mapped(transfer.adopted(self._parts, state), *args)

    def _train(self, state: State, num_updates: int) -> tuple[State, Metrics]:
        footprint.check_results(self._parts, "num_updates", num_updates, len(Metrics._fields))

        def updates(state: State) -> tuple[State, Metrics]:
            return lax.scan(lambda state, _: self._local_step(state), state, length=num_updates)

        return self._on_each_device(updates, state, (self._specs, _WHOLE))

    def _evaluate(self, state: State, key: Array, num_episodes: int, greedy: bool) -> Array:
        parts, axis_name = self._parts, self._parts.sharding.axis_name
        footprint.check_results(parts, "num_episodes", num_episodes, 1)
        share = -(-num_episodes // parts.sharding.devices)

        def play(state: State, key: Array) -> Array:
            mine = rollout.episode_returns(
                parts.task,
                self._policy_of(state),
                state.params,
                key,
                share,
                greedy=greedy,
                first_env=parts.sharding.device_index() * share,
                backend=parts.backend,
            )
            return lax.all_gather(mine, axis_name, tiled=True)[:num_episodes] if axis_name else mine

        return self._on_each_device(play, state, _WHOLE, streams.typed(key))
