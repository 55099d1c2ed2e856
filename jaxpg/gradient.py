"""Stage three: weighted log-probabilities become a gradient.

Objectives are functions of one step, to be maximised. Gradients are summed over steps, and it is
for the caller to divide, once, by the size of its whole batch. `policy_gradient` is such a caller.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxpg import backends, objectives, recurrence
from jaxpg.backends import Backend, ModelObjective
from jaxpg.distributions import MultiCategorical
from jaxpg.models.modules import as_critic
from jaxpg.models.policy import as_policy
from jaxpg.models.protocol import Model
from jaxpg.recurrence import History
from jaxpg.rollout import Trajectory
from jaxpg.sizes import one_of

__all__ = ["critic_gradient", "policy_gradient", "summed_gradient"]


def summed_gradient(
    function: Callable[[PyTree, PyTree], Any],
    params: PyTree,
    samples: PyTree,
    mask: Bool[Array, "time env"] | None = None,
    *,
    has_aux: bool = False,
    backend: str | Backend = "auto",
) -> PyTree:
    """The gradient of the sum of `function(params, sample)` over the steps of a batch.

    Except on the reference back end, memory does not grow with the batch.

    Args:
        function: From the parameters, and one step of one environment, to a number.
        params: What is differentiated.
        samples: A pytree of (time, env, ...) arrays.
        mask: The steps that count. The others may hold anything, even NaN. Default: all.
        has_aux: `function` also returns a pytree of numbers, whose sums follow the gradient.
        backend: What computes it, as for the algorithms.

    Example:
        >>> samples, mask = jnp.array([[1.0, 2.0], [3.0, jnp.nan]]), jnp.array([[1, 1], [1, 0]]) > 0
        >>> print(jaxpg.gradient.summed_gradient(lambda w, x: w * x, 0.5, samples, mask))
        6.0
    """
    objective = function if has_aux else lambda *args: (function(*args), None)
    gradient, sums = backends.resolve(backend).summed_gradient(objective, params, samples, mask)
    return (gradient, sums) if has_aux else gradient


def objective_and_entropy(
    entropy_coef: ArrayLike, prediction: Any, action: Array, weight: Array
) -> tuple[Array, Array]:
    choices = prediction.distribution
    return objectives.objective(choices, action, weight, entropy_coef), choices.entropy()


def _history(model: Model, trajectory: Trajectory, memory: PyTree) -> History:
    if trajectory.terminated is None:
        return History(memory)
    if memory is None and model.initial_memory() is not None:
        raise ValueError(
            "a segment goes on from earlier steps: pass the memory of the positions that it "
            "started from, as memory=positions.memory"
        )
    return History(memory, trajectory.ended)


def policy_gradient(
    policy: Any,
    params: PyTree,
    trajectory: Trajectory,
    weights: Float[Array, "time env"],
    *,
    entropy_coef: ArrayLike = 0.0,
    on_policy: bool = False,
    memory: PyTree = None,
    backend: str | Backend = "auto",
) -> PyTree:
    """The score-function estimate of the direction in which the expected return rises.

    That is the mean over environments of `sum_t weights[t] * grad log pi(action[t] | seen[t])`.

    Args:
        policy: A Flax module from one observation to logits or a distribution, or a `Model`.
        params: The policy's.
        trajectory: From `jaxpg.rollout`.
        weights: One per step, from `jaxpg.returns`.
        entropy_coef: The weight of a bonus for the entropy at each step.
        on_policy: A promise that `params` played `trajectory`, so that its recorded distributions
            may be reused. The built-in MLP with one hidden layer then has a closed form.
        memory: For a recurrent policy and a segment, that of the positions where it started.
        backend: What computes it, as for the algorithms.

    Example:
        >>> key, policy = jax.random.key(0), jaxpg.MLP(outputs=2)
        >>> params = policy.init(key, jnp.zeros(4))
        >>> played = jaxpg.rollout.episodes("CartPole-v1", policy, params, key, 8, horizon=40)
        >>> weights = jaxpg.returns.to_go(played.reward, played.mask, gamma=0.99)
        >>> ascent = jaxpg.gradient.policy_gradient(policy, params, played, weights)
        >>> jax.tree.structure(ascent) == jax.tree.structure(params)
        True
    """
    seen, action, mask = trajectory.observation, trajectory.action, trajectory.mask
    if weights.shape != mask.shape:
        raise ValueError(f"weights have shape {weights.shape}, but the mask has {mask.shape}")
    played = trajectory.distribution
    parts = played.sizes if isinstance(played, MultiCategorical) else ()
    model = as_policy(policy, one_of(seen, 2), parts, jnp.issubdtype(action.dtype, jnp.integer))
    of_step = partial(objective_and_entropy, entropy_coef)
    objective = ModelObjective(model, of_step, played if on_policy else None)
    batch = (seen, action, weights), mask, _history(model, trajectory, memory)
    total, _ = recurrence.summed_gradient(objective, params, *batch, backends.resolve(backend))
    return jax.tree.map(lambda x: x / weights.shape[1], total)


def critic_gradient(
    critic: Any,
    params: PyTree,
    observations: PyTree,
    targets: Float[Array, "time env"],
    mask: Bool[Array, "time env"] | None = None,
    *,
    memory: PyTree = None,
    ended: Bool[Array, "time env"] | None = None,
    backend: str | Backend = "auto",
) -> PyTree:
    """The gradient of minus half the critic's squared error, summed over steps.

    Args:
        critic: A Flax module from one observation to one number, or a `Model`.
        params: The critic's.
        observations: A pytree of (time, env, ...) arrays.
        targets: The value that it should give at each step.
        mask: The steps that count. Default: all.
        memory: A recurrent critic's, in each environment at the first step. Default: cleared.
        ended: The steps after which that is cleared. Default: none.
        backend: What computes it, as for the algorithms.
    """

    def of_step(prediction: Any, target: Array) -> tuple[Array, None]:
        return objectives.value_objective(prediction.value, target), None

    objective = ModelObjective(as_critic(critic, one_of(observations, 2)), of_step)
    batch = (observations, targets), mask, History(memory, ended)
    return recurrence.summed_gradient(objective, params, *batch, backends.resolve(backend))[0]
