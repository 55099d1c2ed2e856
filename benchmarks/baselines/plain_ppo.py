"""PPO as it is usually written in JAX, on a suite's own batched and restarting environment.

It takes jaxpg's networks and options. As is usual, it treats a time limit as a termination, which
spares it the critic's pass over final observations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.stats import norm

from jaxpg.masks import action_mask


class Batched(NamedTuple):
    reset: Callable[..., Any]  # keys -> (observations, states)
    step: Callable[..., Any]  # keys, states, actions -> (observations, states, rewards, done)


def _jumanji(name: str) -> Batched:
    import jumanji

    env = jumanji.wrappers.VmapWrapper(jumanji.wrappers.AutoResetWrapper(jumanji.make(name)))

    def reset(keys: jax.Array) -> Any:
        state, timestep = env.reset(keys)
        return timestep.observation, state

    def step(keys: jax.Array, state: Any, action: jax.Array) -> Any:
        state, timestep = env.step(state, action)
        return timestep.observation, state, timestep.reward, timestep.last()

    return Batched(reset, step)


def _playground(name: str) -> Batched:
    from mujoco_playground import registry, wrapper

    env = wrapper.wrap_for_brax_training(registry.load(name, config_overrides={"impl": "jax"}))

    def step(keys: jax.Array, state: Any, action: jax.Array) -> Any:
        state = env.step(state, action.clip(-1, 1))
        return state.obs, state, state.reward, state.done > 0

    return Batched(lambda keys: ((state := env.reset(keys)).obs, state), step)


def _navix(name: str) -> Batched:
    import navix

    env = navix.make(name)

    def step(key: jax.Array, timestep: Any, action: jax.Array) -> Any:
        timestep = env.step(timestep, action)
        return timestep.observation, timestep, timestep.reward, timestep.is_done()

    return Batched(jax.vmap(lambda key: ((x := env.reset(key)).observation, x)), jax.vmap(step))


def _craftax(name: str) -> Batched:
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=True)
    return Batched(jax.vmap(env.reset), jax.vmap(lambda *args: env.step(*args)[:4]))


def _gymnax(name: str) -> Batched:
    env, params = gymnax.make(name)

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        observation, state, reward, terminated, truncated, _ = env.step(key, state, action, params)
        return observation, state, reward, terminated | truncated

    return Batched(jax.vmap(lambda key: env.reset(key, params)), jax.vmap(step))


_SUITES = {
    "": _gymnax,
    "jumanji": _jumanji,
    "playground": _playground,
    "navix": _navix,
    "craftax": _craftax,
}


def _unrolled(step: Callable[..., Any], state: Any, inputs: jax.Array) -> Any:
    outputs = []
    for x in inputs:
        state, output = step(state, x)
        outputs.append(output)
    return state, jax.tree.map(lambda *xs: jnp.stack(xs), *outputs)


class PlainPPO:
    def __init__(self, algo: Any) -> None:
        suite, _, name = algo.options.env.rpartition("/")
        self.env, self.options = _SUITES[suite](name), algo.options
        self.policy, self.critic = algo.policy, algo.critic
        # On a CPU, XLA differentiates a convolution tens of times more slowly inside a loop.
        self.scan = _unrolled if self.options.encoder == "cnn" else lax.scan
        clip = optax.clip_by_global_norm(self.options.max_grad_norm)
        self.optimizer = optax.chain(clip, optax.adam(self.options.learning_rate, eps=1e-5))

    @partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array, params: Any) -> Any:
        """`params` are the policy's and the critic's."""
        positions = self.env.reset(jax.random.split(key, self.options.num_envs))
        return params, self.optimizer.init(params), positions, key

    def _outputs(self, params: Any, observations: Any) -> Any:
        outputs = jax.vmap(partial(self.policy.apply, params[0]))(observations)
        if (mask := action_mask(observations)) is not None:
            outputs = jnp.where(mask, outputs, -1e9)
        return outputs, jax.vmap(partial(self.critic.apply, params[1]))(observations)[:, 0]

    def _log_prob_and_entropy(self, outputs: Any, action: jax.Array) -> Any:
        if isinstance(outputs, jax.Array):
            logs = jax.nn.log_softmax(outputs)
            return jnp.take_along_axis(logs, action[:, None], 1)[:, 0], -(jnp.exp(logs) * logs).sum(
                1
            )
        log_prob = norm.logpdf(action, outputs.mean, jnp.exp(outputs.log_std)).sum(1)
        return log_prob, outputs.log_std.sum(1)

    def _act(self, positions: Any, outputs: Any, value: jax.Array, key: jax.Array) -> Any:
        keys = jax.random.split(key, 1 + self.options.num_envs)
        is_discrete = isinstance(outputs, jax.Array)
        action = (
            jax.random.categorical(keys[0], outputs) if is_discrete else outputs.sample(keys[0])
        )
        observation, state, reward, done = self.env.step(keys[1:], positions[1], action)
        log_prob, _ = self._log_prob_and_entropy(outputs, action)
        return (observation, state), (positions[0], action, log_prob, value, reward, done)

    def _step(self, params: Any, positions: Any, key: jax.Array) -> Any:
        return self._act(positions, *self._outputs(params, positions[0]), key)

    def _last_value(self, params: Any, positions: Any) -> jax.Array:
        return self._outputs(params, positions[0])[1]

    def _shuffled(self, key: jax.Array, count: int) -> jax.Array:
        keys = jax.random.split(key, self.options.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, count))(keys)
        return orders.reshape(self.options.epochs * self.options.minibatches, -1)

    def _minibatches(self, key: jax.Array, columns: Any, done: jax.Array, start: Any) -> Any:
        """An index for each, and the function from one to its minibatch."""
        samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), columns)
        return self._shuffled(key, done.size), lambda i: jax.tree.map(lambda x: x[i], samples)

    def _loss(self, params: Any, batch: Any) -> jax.Array:
        return self._loss_of(*self._outputs(params, batch[0]), *batch[1:])

    def _loss_of(self, outputs: Any, values: jax.Array, *batch: jax.Array) -> jax.Array:
        (actions, old, advantages, targets), clip = batch, self.options.clip
        log_probs, entropy = self._log_prob_and_entropy(outputs, actions)
        ratio = jnp.exp(log_probs - old)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages)
        return (0.5 * (values - targets) ** 2 - gain - self.options.entropy_coef * entropy).mean()

    def _update(self, state: Any, _: Any) -> Any:
        options, (params, opt_state, start, key) = self.options, state
        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        keys = jax.random.split(rollout_key, options.rollout_steps)
        positions, (*played, values, rewards, done) = lax.scan(
            partial(self._step, params), start, keys
        )

        def look_back(later: Any, now: Any) -> Any:
            value, reward, done = now
            ahead = options.gamma * ~done * (later[1] + options.gae_lambda * later[0])
            return (reward + ahead - value, value), reward + ahead - value

        last = self._last_value(params, positions)
        _, advantages = lax.scan(look_back, (0 * last, last), (values, rewards, done), reverse=True)
        standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        columns = *played, standardized, advantages + values
        minibatches, pick = self._minibatches(shuffle_key, columns, done, start)

        def descend(learned: Any, index: jax.Array) -> Any:
            gradient = jax.grad(self._loss)(learned[0], pick(index))
            updates, opt_state = self.optimizer.update(gradient, learned[1])
            return (optax.apply_updates(learned[0], updates), opt_state), None

        learned, _ = self.scan(descend, (params, opt_state), minibatches)
        return (*learned, positions, key), rewards.mean()

    @partial(jax.jit, static_argnums=(0, 2))
    def train(self, state: Any, num_updates: int) -> Any:
        """The state, and each update's mean reward per step."""
        return self.scan(self._update, state, jnp.arange(num_updates))
