"""The optimisers that the options ask for."""

from typing import Any

import jax
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxpg.options import Options, value_at
from jaxpg.sizes import as_vector


def _on_one_vector(inner: Any) -> Any:
    """One vector compiles and runs faster than many small arrays."""

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = inner.update(as_vector(gradient), state)
        return ravel_pytree(gradient)[1](updates), state

    return optax.GradientTransformation(lambda params: inner.init(as_vector(params)), update)


def _adam(options: Options, learning_rate: Any, steps_per_update: int) -> Any:
    def rate_at(step: Array) -> Array:
        rate = value_at(learning_rate, step // steps_per_update)
        if options.decay_updates:
            rate *= optax.linear_schedule(1.0, 0.05, options.decay_updates * steps_per_update)(step)
        return rate

    rate = rate_at if options.decay_updates or callable(learning_rate) else learning_rate
    # Far too small to change an update, `eps_root` keeps meta-gradients finite at dead units.
    adam = optax.adam(rate, eps=options.adam_epsilon, eps_root=1e-30)
    if options.max_grad_norm is not None:
        adam = optax.chain(optax.clip_by_global_norm(options.max_grad_norm), adam)
    return _on_one_vector(adam)


def for_policy_and_critic(options: Options, steps_per_update: int) -> tuple[Any, Any]:
    if options.optimizer is not None:
        if not hasattr(options.optimizer, "update"):
            raise TypeError("optimizer must be an optax transformation, like optax.adam(0.01)")
        return options.optimizer, options.optimizer
    rate, critic_rate = options.learning_rate, options.critic_learning_rate
    critic_rate = rate if critic_rate is None else critic_rate
    return _adam(options, rate, steps_per_update), _adam(options, critic_rate, steps_per_update)


def with_schedules_at(opt_state: PyTree, step: Array) -> PyTree:
    """So that step sizes still follow the count of updates when an update ends early."""

    def is_schedule(part: Any) -> bool:
        return isinstance(part, optax.ScaleByScheduleState)

    def moved(part: Any) -> Any:
        return part._replace(count=step) if is_schedule(part) else part

    return jax.tree.map(moved, opt_state, is_leaf=is_schedule)
