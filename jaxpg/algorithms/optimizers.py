"""The optimisers that the options ask for."""

from typing import Any

import optax
from jaxtyping import Array

from jaxpg.options import Options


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


def for_policy_and_critic(options: Options, steps_per_update: int) -> tuple[Any, Any]:
    if options.optimizer is not None:
        if not hasattr(options.optimizer, "update"):
            raise TypeError("optimizer must be an optax transformation, like optax.adam(0.01)")
        return options.optimizer, options.optimizer
    rate, critic_rate = options.learning_rate, options.critic_learning_rate
    critic_rate = rate if critic_rate is None else critic_rate
    return _adam(options, rate, steps_per_update), _adam(options, critic_rate, steps_per_update)
