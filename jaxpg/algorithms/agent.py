"""The parts that every algorithm's update is made of, bound to one set of options."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxpg import normalization, policies, rollout
from jaxpg.algorithms import networks
from jaxpg.algorithms.interface import Actors, Counter, Metrics, State
from jaxpg.compute import hardware, tiles
from jaxpg.envs import Task
from jaxpg.options import MEANING_OPTIONS, OPTIMIZER_OPTIONS, Options
from jaxpg.returns import Mask, Steps
from jaxpg.rollout import Trajectory

# Adam's first steps are full-sized however weak the evidence, and can settle a policy before it has
# met a rare reward. A bonus that stayed would outweigh small rewards for good.
_FADING_ENTROPY_COEF = optax.linear_schedule(0.04, 0.0, 100)
# Scaled up, the smallest cost would outweigh that bonus. So at first, advantages are not.
_FADING_LEAST_DEVIATION = optax.linear_schedule(1.0, 0.0, 10)


class Totals(NamedTuple):
    """What one device adds up for an update's metrics."""

    episodes: Array  # that ended
    episode_reward: Array  # over those episodes, parts from earlier updates included
    episode_steps: Array
    env_steps: Array
    entropy: Array


def _adam(options: Options, learning_rate: Any, steps_per_update: int) -> Any:
    rate = learning_rate
    if options.decay_updates:
        decay = optax.linear_schedule(1.0, 0.05, options.decay_updates * steps_per_update)

        def rate(step: Array) -> Array:
            return learning_rate * decay(step)

    # Far too small to change an update, `eps_root` keeps meta-gradients finite at dead units.
    adam = optax.adam(rate, eps=options.adam_epsilon, eps_root=1e-30)
    if options.max_grad_norm is not None:
        adam = optax.chain(optax.clip_by_global_norm(options.max_grad_norm), adam)
    return optax.flatten(adam)  # one vector compiles and runs faster than many small arrays


def _unused_options(options: Options, task: Task, has_critic: bool) -> dict[str, str]:
    """The options that have no effect here, each with the reason."""
    unused = networks.unused_options(options, task, has_critic)
    if options.optimizer is not None:
        unused |= dict.fromkeys(OPTIMIZER_OPTIONS, "on your own optimizer: set it there")
    if not has_critic:
        unused |= dict.fromkeys(("critic", "critic_learning_rate"), 'without baseline="value"')
    if options.normalize_observations and all(task.categories):
        unused["normalize_observations"] = "on Discrete observations"
    return unused


class Agent:
    def __init__(
        self, options: Options, *, has_critic: bool, runs_on: bool, steps_per_update: int = 1
    ) -> None:
        """`runs_on` says that episodes span updates; `steps_per_update` counts optimiser steps."""
        self.task, self.runs_on = Task(options.env, options.env_params), runs_on
        self.options = options = options.completed(self.task.discrete)
        self._split_batch()
        self.unused = _unused_options(options, self.task, has_critic)
        options.refuse(self.unused)
        self.policy, self.param_shapes = networks.build_policy(options, self.task)
        self.critic, self.critic_shapes = None, None
        if has_critic:
            self.critic, self.critic_shapes = networks.build_critic(options, self.task)
        self.made_with = tuple(
            (name, getattr(options, name)) for name in MEANING_OPTIONS if name not in self.unused
        )
        if options.optimizer is None:
            rate, critic_rate = options.learning_rate, options.critic_learning_rate
            self.optimizer = _adam(options, rate, steps_per_update)
            critic_rate = rate if critic_rate is None else critic_rate
            self.critic_optimizer = _adam(options, critic_rate, steps_per_update)
        else:
            if not hasattr(options.optimizer, "update"):
                raise TypeError("optimizer must be an optax transformation, like optax.adam(0.01)")
            self.optimizer = self.critic_optimizer = options.optimizer

    def _split_batch(self) -> None:
        mesh, num_envs = self.options.mesh, self.options.num_envs
        if not isinstance(mesh, jax.sharding.Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r:.80}")
        self.axis_name = None if mesh is None else mesh.axis_names
        self.devices = 1 if mesh is None else math.prod(mesh.axis_sizes)
        self.local_envs, left_over = divmod(num_envs, self.devices)
        if left_over:
            raise ValueError(
                f"num_envs={num_envs} cannot be split evenly over the mesh's {self.devices} "
                f"devices: use a multiple of {self.devices}, or a smaller mesh"
            )

    def first_env(self) -> Any:
        """The index, in the whole batch, of this device's first environment."""
        return lax.axis_index(self.axis_name) * self.local_envs if self.axis_name else 0

    def initial_state(self, key: Array, learned: Mapping[str, PyTree]) -> State:
        """A fresh state, but for the fields in `learned`."""
        policy_key, critic_key, env_key, key = jax.random.split(key, 4)

        def weights(field: str, network: Any, key: Array) -> PyTree:
            if field in learned:
                return learned[field]
            return networks.initial_params(network, key, self.task)

        params, zero = weights("params", self.policy, policy_key), jnp.zeros((), jnp.uint32)
        counts = jnp.int32(0), Counter(zero, zero)
        state = State(params, self.optimizer.init(params), key, *counts, made_with=self.made_with)
        if self.critic is not None:
            params = weights("critic_params", self.critic, critic_key)
            opt_state = self.critic_optimizer.init(params)
            state = state.replace(critic_params=params, critic_opt_state=opt_state)
        state = state.replace(**{**self.initial_statistics(), **learned})
        if self.runs_on:
            where = rollout.start(self.task, env_key, self.local_envs, first_env=self.first_env())
            state = state.replace(actors=Actors(where, *[jnp.zeros(self.local_envs)] * 3))
        return state

    def initial_statistics(self) -> dict[str, PyTree]:
        """Those that the options ask for, by their field in the state."""
        statistics: dict[str, PyTree] = {}
        if self.options.normalize_observations:
            observation = self.task.shapes[0], self.task.categories
            statistics["observation_stats"] = normalization.start_observations(*observation)
        if self.options.scale_rewards:
            statistics["reward_stats"] = normalization.RunningMoments.start()
        return statistics

    def entropy_coef(self, state: State) -> Any:
        if self.options.entropy_coef is None:
            return _FADING_ENTROPY_COEF(state.updates)
        return self.options.entropy_coef

    def least_advantage_deviation(self, state: State) -> Any:
        return _FADING_LEAST_DEVIATION(state.updates) if self.options.entropy_coef is None else 0.0

    def seeing(self, network: Any, state: State) -> policies.Network:
        """`network` behind the state's observation statistics, if it keeps any."""
        if (statistics := state.observation_stats) is None:
            return network
        return policies.Preprocessed(
            network, lambda seen: normalization.normalize(statistics, seen)
        )

    def values(self, state: State, observations: PyTree, mask: Mask) -> Steps:
        critic = self.seeing(self.critic, state)
        return tiles.map_steps(
            lambda seen: policies.value(critic, state.critic_params, seen), observations, mask
        )

    def scaled_rewards(
        self, state: State, trajectory: Trajectory, ended: Mask
    ) -> tuple[State, Steps]:
        """The rewards to learn from, and the state with their statistics brought up to date."""
        if state.reward_stats is None:
            return state, trajectory.reward
        actors, reward = state.actors, trajectory.reward
        carried = actors.discounted_return if actors else jnp.zeros(self.local_envs)
        so_far = normalization.discounted_so_far(reward, ended, self.options.gamma, carried)
        statistics = state.reward_stats.updated(so_far, trajectory.mask, self.axis_name)
        if actors:
            actors = actors.replace(discounted_return=jnp.where(ended[-1], 0, so_far[-1]))
        state = state.replace(reward_stats=statistics, actors=actors)
        return state, normalization.scale(statistics, reward)

    def _ascend(
        self, optimizer: Any, direction: PyTree, count: int, params: PyTree, opt_state: PyTree
    ) -> Any:
        """One step uphill along the mean, if each device's `direction` is a sum of `count`."""
        total = hardware.global_sum(direction, self.axis_name)
        gradient = jax.tree.map(lambda x: -x / (count * self.devices), total)
        updates, opt_state = optimizer.update(gradient, opt_state, params)
        norm = jnp.linalg.norm(ravel_pytree(lax.stop_gradient(gradient))[0])
        return optax.apply_updates(params, updates), opt_state, norm

    def learn_policy(self, state: State, direction: PyTree, count: int = 1) -> tuple[State, Array]:
        """Also gives the gradient's norm, as `learn_critic` does."""
        params, opt_state, norm = self._ascend(
            self.optimizer, direction, count, state.params, state.opt_state
        )
        return state.replace(params=params, opt_state=opt_state), norm

    def learn_critic(self, state: State, direction: PyTree, count: int) -> tuple[State, Array]:
        params, opt_state, norm = self._ascend(
            self.critic_optimizer, direction, count, state.critic_params, state.critic_opt_state
        )
        return state.replace(critic_params=params, critic_opt_state=opt_state), norm

    def conclude(
        self, before: State, after: State, trajectory: Trajectory, totals: Totals, *norms: Array
    ) -> tuple[State, Metrics]:
        """Count the update and report on it. What was learned is kept only if it was finite.

        `norms` are those of the policy's gradient, and of the critic's if there is one.
        """
        finite = jnp.isfinite(sum(norms))
        if (statistics := before.observation_stats) is not None:
            statistics = normalization.update_observations(
                statistics, trajectory.observation, trajectory.mask, self.axis_name
            )
            after = after.replace(observation_stats=statistics)

        def learnable(state: State) -> State:
            return state.replace(actors=None)

        kept = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old),
            learnable(after),
            learnable(before),
        )
        totals = hardware.global_sum(totals, self.axis_name)
        episodes, steps = totals.episodes, totals.env_steps

        def per_episode(total: Array) -> Array:
            return jnp.where(episodes > 0, total / jnp.maximum(episodes, 1), jnp.nan)

        metrics = Metrics(
            episode_return=per_episode(totals.episode_reward),
            episode_length=per_episode(totals.episode_steps),
            episodes=episodes,
            env_steps=steps,
            entropy=totals.entropy / steps,
            grad_norm=norms[0],
            skipped=~finite,
        )
        counts = {"updates": before.updates + 1, "env_steps": before.env_steps + steps}
        return kept.replace(actors=after.actors, **counts), metrics

    def kernel_obstacle(self) -> str | None:
        """Why the fused kernels cannot play this task with this policy, or None if they can."""
        from jaxpg.kernels import rollout as kernel  # Pallas is slow to import

        def look(key: Array) -> None:
            state = self.initial_state(key, {})
            found.append(kernel.obstacle(self.task, self.seeing(self.policy, state), state.params))

        found: list[str | None] = []
        jax.eval_shape(look, jax.random.key(0))
        return found[0]
