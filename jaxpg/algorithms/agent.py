"""The parts that every algorithm's update is made of, bound to one set of options."""

import math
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
from jaxpg.options import MLP_OPTIONS, OPTIMIZER_OPTIONS, Options
from jaxpg.returns import Mask, Steps
from jaxpg.rollout import Trajectory


class Totals(NamedTuple):
    """What one device adds up for an update's metrics."""

    episodes: Array  # that ended
    episode_reward: Array  # over those episodes, parts from earlier updates included
    episode_steps: Array
    env_steps: Array
    entropy: Array


class Learned(NamedTuple):
    grad_norm: Array
    finite: Array


def _adam(options: Options, learning_rate: Any, steps_per_update: int) -> Any:
    rate = learning_rate
    if options.decay_updates:
        decay = optax.linear_schedule(1.0, 0.05, options.decay_updates * steps_per_update)

        def rate(step: Array) -> Array:
            return learning_rate * decay(step)

    # Far too small to change an update, `eps_root` keeps meta-gradients finite at dead units.
    adam = optax.adam(rate, eps_root=1e-30)
    if options.max_grad_norm is not None:
        adam = optax.chain(optax.clip_by_global_norm(options.max_grad_norm), adam)
    return optax.flatten(adam)  # one vector compiles and runs faster than many small arrays


def _norm(tree: PyTree) -> Array:
    return jnp.linalg.norm(ravel_pytree(lax.stop_gradient(tree))[0])


def _ascend(optimizer: Any, direction: PyTree, params: PyTree, opt_state: PyTree) -> Any:
    updates, opt_state = optimizer.update(jax.tree.map(jnp.negative, direction), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


class Agent:
    def __init__(
        self, options: Options, *, has_critic: bool, runs_on: bool, steps_per_update: int = 1
    ) -> None:
        """`runs_on` says that episodes span updates; `steps_per_update` counts optimiser steps."""
        self.options, self.runs_on = options, runs_on
        self.task = Task(options.env, options.env_params)
        self._split_batch()
        if not has_critic:
            options.refuse("critic", "critic_learning_rate", because='without baseline="value"')
        if options.policy is not None and (options.critic is not None or not has_critic):
            options.refuse(*MLP_OPTIONS, because="on your own network")
        if options.normalize_observations and all(self.task.categories):
            options.refuse("normalize_observations", because="on Discrete observations")
        self.policy, self.param_shapes = networks.build_policy(options, self.task)
        self.critic = networks.build_critic(options, self.task) if has_critic else None
        if options.optimizer is None:
            rate, critic_rate = options.learning_rate, options.critic_learning_rate
            self.optimizer = _adam(options, rate, steps_per_update)
            critic_rate = rate if critic_rate is None else critic_rate
            self.critic_optimizer = _adam(options, critic_rate, steps_per_update)
        else:
            options.refuse(*OPTIMIZER_OPTIONS, because="on your own optimizer: set it there")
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

    def initial_state(self, key: Array, params: PyTree) -> State:
        policy_key, critic_key, env_key, key = jax.random.split(key, 4)
        if params is None:
            params = networks.initial_params(self.policy, policy_key, self.task)
        zero = jnp.zeros((), jnp.uint32)
        state = State(params, self.optimizer.init(params), key, jnp.int32(0), Counter(zero, zero))
        if self.critic is not None:
            params = networks.initial_params(self.critic, critic_key, self.task)
            opt_state = self.critic_optimizer.init(params)
            state = state.replace(critic_params=params, critic_opt_state=opt_state)
        if self.options.normalize_observations:
            statistics = normalization.start_observations(self.task.shapes[0], self.task.categories)
            state = state.replace(observation_stats=statistics)
        if self.options.scale_rewards:
            state = state.replace(reward_stats=normalization.RunningMoments.start())
        if self.runs_on:
            where = rollout.start(self.task, env_key, self.local_envs, first_env=self.first_env())
            state = state.replace(actors=Actors(where, *[jnp.zeros(self.local_envs)] * 3))
        return state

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

    def learn(
        self, state: State, direction: PyTree, critic_direction: PyTree = None
    ) -> tuple[State, Learned]:
        """One optimiser step uphill, along the mean of the devices' directions."""
        directions = hardware.global_sum((direction, critic_direction), self.axis_name)
        direction, critic_direction = jax.tree.map(lambda x: x / self.devices, directions)
        params, opt_state = _ascend(self.optimizer, direction, state.params, state.opt_state)
        state = state.replace(params=params, opt_state=opt_state)
        if critic_direction is not None:
            params, opt_state = _ascend(
                self.critic_optimizer, critic_direction, state.critic_params, state.critic_opt_state
            )
            state = state.replace(critic_params=params, critic_opt_state=opt_state)
        norm, critic_norm = _norm(direction), _norm(critic_direction)
        return state, Learned(norm, jnp.isfinite(norm + critic_norm))

    def conclude(
        self, before: State, after: State, trajectory: Trajectory, totals: Totals, learned: Learned
    ) -> tuple[State, Metrics]:
        """Count the update and report on it. What was learned is kept only if it was finite."""
        if (statistics := before.observation_stats) is not None:
            statistics = normalization.update_observations(
                statistics, trajectory.observation, trajectory.mask, self.axis_name
            )
            after = after.replace(observation_stats=statistics)

        def learnable(state: State) -> State:
            return state.replace(key=None, actors=None)

        kept = jax.tree.map(
            lambda new, old: jnp.where(learned.finite, new, old),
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
            grad_norm=learned.grad_norm,
            skipped=~learned.finite,
        )
        counts = {"updates": before.updates + 1, "env_steps": before.env_steps + steps}
        return kept.replace(key=after.key, actors=after.actors, **counts), metrics

    def kernel_obstacle(self) -> str | None:
        """Why the fused kernels cannot play this task with this policy, or None if they can."""
        from jaxpg.kernels import rollout as kernel  # Pallas is slow to import

        def look(key: Array) -> None:
            state = self.initial_state(key, None)
            found.append(kernel.obstacle(self.task, self.seeing(self.policy, state), state.params))

        found: list[str | None] = []
        jax.eval_shape(look, jax.random.key(0))
        return found[0]
