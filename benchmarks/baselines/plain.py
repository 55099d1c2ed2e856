"""REINFORCE as it is usually written in JAX: `vmap(env.step)` in a `scan`, then autodiff.

It has jaxpg's estimator and optimiser, and takes the same Flax modules. With a mesh, each device
plays and differentiates its share of the environments, as in jaxpg.
"""

from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.stats import norm


class State(NamedTuple):
    params: Any
    opt_state: Any
    key: jax.Array


class Metrics(NamedTuple):
    episode_return: jax.Array
    env_steps: jax.Array


class PlainReinforce:
    def __init__(
        self,
        env: str,
        policy: Any,
        num_envs: int,
        learning_rate: float = 0.01,
        gamma: float = 0.99,
        mesh: Any = None,
    ) -> None:
        self.env, self.env_params = gymnax.make(env)
        self.policy, self.num_envs, self.gamma = policy, num_envs, gamma
        self.mesh = mesh
        self.optimizer = optax.adam(learning_rate)

    @partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array, params: Any = None) -> State:
        key, policy_key = jax.random.split(key)
        if params is None:
            params = self.policy.init(policy_key, self.env.reset(key, self.env_params)[0])
        return State(params, self.optimizer.init(params), key)

    @partial(jax.jit, static_argnums=0)
    def act(self, state: State, key: jax.Array, observation: jax.Array) -> jax.Array:
        return self._sample(key, self.policy.apply(state.params, observation))

    def _sample(self, key: jax.Array, output: Any) -> jax.Array:
        if isinstance(output, jax.Array):
            return jax.random.categorical(key, output)
        return output.mean + jnp.exp(output.log_std) * jax.random.normal(key, output.mean.shape)

    def _log_prob(self, output: Any, action: jax.Array) -> jax.Array:
        if isinstance(output, jax.Array):
            return jnp.take_along_axis(jax.nn.log_softmax(output), action[..., None], -1)[..., 0]
        return norm.logpdf(action, output.mean, jnp.exp(output.log_std)).sum(-1)

    def _rollout(self, params: Any, key: jax.Array, num_envs: int) -> tuple[jax.Array, ...]:
        reset_key, key = jax.random.split(key)
        reset = jax.vmap(self.env.reset, (0, None))
        env_step = jax.vmap(self.env.step, (0, 0, 0, None))

        def step(carry: Any, key: jax.Array) -> Any:
            observation, env_state, alive = carry
            action_key, step_key = jax.random.split(key)
            outputs = jax.vmap(self.policy.apply, (None, 0))(params, observation)
            action = self._sample(action_key, outputs)
            following, env_state, reward, terminated, truncated, _ = env_step(
                jax.random.split(step_key, num_envs), env_state, action, self.env_params
            )
            carry = following, env_state, alive & ~(terminated | truncated)
            return carry, (observation, action, reward * alive, alive)

        start = reset(jax.random.split(reset_key, num_envs), self.env_params)
        keys = jax.random.split(key, self.env_params.max_steps_in_episode)
        return lax.scan(step, (*start, jnp.ones(num_envs, bool)), keys)[1]

    @partial(jax.jit, static_argnums=0)
    def step(self, state: State) -> tuple[State, Metrics]:
        if self.mesh is None:
            return self._step(state, None)
        step, whole = partial(self._step, axis=self.mesh.axis_names), jax.P()
        mapped = jax.shard_map(
            step, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        return mapped(state)

    def _step(self, state: State, axis: Any) -> tuple[State, Metrics]:
        def total(tree: Any) -> Any:
            return lax.psum(tree, axis) if axis else tree

        key, rollout_key = jax.random.split(state.key)
        if axis:
            rollout_key = jax.random.fold_in(rollout_key, lax.axis_index(axis))
        num_envs = self.num_envs // total(1)
        observations, actions, rewards, mask = self._rollout(state.params, rollout_key, num_envs)

        def discount(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (reward + self.gamma * later,) * 2

        to_go = lax.scan(discount, jnp.zeros(num_envs), rewards, reverse=True)[1]
        others = jnp.maximum(total(mask.sum(1, keepdims=True)) - 1, 1)
        weights = mask * (to_go - (total(to_go.sum(1, keepdims=True)) - to_go) / others)

        def loss(params: Any) -> jax.Array:
            outputs = jax.vmap(jax.vmap(partial(self.policy.apply, params)))(observations)
            return -(weights * self._log_prob(outputs, actions)).sum() / self.num_envs

        gradient = total(jax.grad(loss)(state.params))
        updates, opt_state = self.optimizer.update(gradient, state.opt_state)
        state = State(optax.apply_updates(state.params, updates), opt_state, key)
        return state, total(Metrics(rewards.sum() / self.num_envs, mask.sum()))

    @partial(jax.jit, static_argnums=(0, 2))
    def train(self, state: State, num_updates: int) -> tuple[State, Metrics]:
        return lax.scan(lambda state, _: self.step(state), state, length=num_updates)

    @partial(jax.jit, static_argnums=(0, 3))
    def evaluate(self, state: State, key: jax.Array, num_episodes: int = 100) -> jax.Array:
        return self._rollout(state.params, key, num_episodes)[2].sum(0)
