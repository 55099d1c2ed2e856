"""Asks the critic for its values, and moves it toward targets."""

from jaxtyping import Array, PyTree

from jaxpg import gradient
from jaxpg.algorithms import learning, normalizers
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State
from jaxpg.models import Model
from jaxpg.returns import Mask, Steps


def _model(parts: Parts, state: State) -> Model:
    assert parts.critic is not None
    return normalizers.with_normalized_observations(parts.critic.model, state.observation_stats)


def values(parts: Parts, state: State, seen: PyTree, mask: Mask, *, sparse: bool = False) -> Steps:
    """The critic's estimates inside `mask`, and zero elsewhere."""
    critic = _model(parts, state)
    return parts.backend.map_steps(
        lambda one: critic.predict(state.critic_params, None, one).value, seen, mask, sparse=sparse
    )


def fit(
    parts: Parts, state: State, seen: PyTree, targets: Steps, mask: Mask | None, count: int
) -> tuple[State, Array]:
    """One optimiser step on the squared error. Also gives the gradient's norm."""
    total = gradient.critic_gradient(
        _model(parts, state), state.critic_params, seen, targets, mask, backend=parts.backend
    )
    return learning.update_critic(parts, state, total, count)
