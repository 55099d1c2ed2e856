"""How PPO deals out a batch: as single steps, or as whole sequences if there is memory.

Nothing has to cross devices, and the minibatches are the same on any number of them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxpg import streams
from jaxpg.algorithms.learning import Experience
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.sharding import Sharding
from jaxpg.options import PPOOptions
from jaxpg.recurrence import History
from jaxpg.sizes import take


def step_indices(
    options: PPOOptions, sharding: Sharding, key: Array
) -> Int[Array, "epoch minibatch sample"]:
    """Every epoch's minibatches, as flat indices into this device's (time, env) batch.

    Each environment's steps are shuffled and dealt out like cards.
    """
    steps, envs, epochs = options.rollout_steps, sharding.local_envs, options.epochs
    bits = jax.random.bits(key, (epochs + 1, steps + 1), jnp.uint32)
    orders, seeds = bits[1:, 1:].argsort(), streams.seeds(bits[0, :2], sharding.first_env(), envs)
    cuts = jax.vmap(lambda x: jax.random.bits(streams.key(x, 0), (epochs,), jnp.uint32))(seeds)

    def deal(order: Array, cuts: Array) -> Array:
        times = order[((cuts % steps).astype(jnp.int32)[:, None] + jnp.arange(steps)) % steps]
        return (times * envs + jnp.arange(envs)[:, None]).reshape(-1, options.minibatches).T

    return jax.vmap(deal, (0, 1))(orders, cuts)


def sequence_indices(
    options: PPOOptions, sharding: Sharding, key: Array
) -> Int[Array, "epoch minibatch sequence"]:
    """The same as indices of environments. Each group of neighbours gives one to each minibatch."""
    size, groups = options.minibatches, sharding.local_envs // options.minibatches
    seeds = streams.seeds(streams.root(key), sharding.first_env() // size, groups)

    def orders(seed: Array) -> Array:
        return jax.random.bits(streams.key(seed, 0), (options.epochs, size), jnp.uint32).argsort()

    return jnp.moveaxis(jax.vmap(orders)(seeds), 0, 2) + size * jnp.arange(groups)


def check_sizes(parts: Parts[PPOOptions]) -> None:
    options, envs = parts.options, parts.sharding.local_envs
    if parts.has_memory and envs % options.minibatches:
        raise ValueError(
            f"minibatches={options.minibatches} does not divide the {envs} environments per "
            "device: with memory, each minibatch holds whole sequences"
        )
    if envs * options.rollout_steps % options.minibatches:
        raise ValueError(
            f"minibatches={options.minibatches} does not divide the batch of {envs} "
            f"environments per device times rollout_steps={options.rollout_steps}"
        )


def deal(
    parts: Parts[PPOOptions], batch: Experience, key: Array
) -> tuple[Array, Callable[[Array], Experience]]:
    """An index for each minibatch of each epoch, and the function from one to its minibatch."""
    columns = batch.observation, batch.terms, batch.targets

    def sequences(index: Array) -> Experience:
        def of(history: History) -> History:
            return History(take(history.memory, index), take(history.ended, index, axis=1))

        seen, terms, targets = take(columns, index, axis=1)
        return Experience(seen, terms, targets, None, of(batch.history), of(batch.critic_history))

    if parts.has_memory:
        return lax.collapse(sequence_indices(parts.options, parts.sharding, key), 0, 2), sequences
    flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2), columns)
    indices = lax.collapse(step_indices(parts.options, parts.sharding, key), 0, 2)
    return indices, lambda index: Experience(*take(flat, index[None]))
