"""The state that training starts from."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg import rollout
from jaxpg.algorithms import networks, normalizers
from jaxpg.algorithms.networks import Learner
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import Actors, Counter, State
from jaxpg.sizes import repeated


def initial_state(parts: Parts, key: Array, learned: Mapping[str, PyTree]) -> State:
    """One device's fresh state, but for the fields in `learned`."""
    policy_key, critic_key, env_key, key = jax.random.split(key, 4)

    def started(field: str, learner: Learner, key: Array) -> tuple[PyTree, PyTree]:
        if (params := learned.get(field)) is None:
            params = networks.initial_params(learner.model, key, parts.task)
        return params, learner.optimizer.init(params)

    zero = jnp.zeros((), jnp.uint32)
    counts = jnp.int32(0), Counter(zero, zero)
    policy = started("params", parts.policy, policy_key)
    state = State(*policy, key, *counts, made_with=parts.made_with)
    if parts.critic is not None:
        params, opt_state = started("critic_params", parts.critic, critic_key)
        state = state.replace(critic_params=params, critic_opt_state=opt_state)
    state = state.replace(
        **{**normalizers.initial_statistics(parts.options, parts.task), **learned}
    )
    if parts.episodes_span_updates:
        envs, first = parts.sharding.local_envs, parts.sharding.first_env()
        memory = parts.policy.model.initial_memory()
        positions = rollout.start(parts.task, env_key, envs, first_env=first, memory=memory)
        critic_memory = repeated(parts.critic and parts.critic.model.initial_memory(), envs)
        zeros = jnp.zeros(envs)
        state = state.replace(actors=Actors(positions, zeros, zeros, zeros, critic_memory))
    return state
