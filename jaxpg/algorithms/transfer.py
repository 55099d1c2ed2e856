"""Takes in weights and states from elsewhere, unless they would mean something else here."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg.algorithms import normalizers
from jaxpg.algorithms.parts import Parts
from jaxpg.algorithms.state import State, check_made_with


def shaped_like(
    name: str, tree: PyTree, shapes: PyTree, advice: str = "use jax.vmap for a batch"
) -> PyTree:
    """`tree` with the dtypes of `shapes`, whose structure and shapes it must have."""
    try:
        arrays = jax.tree.map(lambda like, x: jnp.asarray(x).astype(like.dtype), shapes, tree)
        if jax.tree.all(jax.tree.map(lambda like, x: like.shape == x.shape, shapes, arrays)):
            return arrays
    except (ValueError, TypeError):
        pass
    wanted, found = (jax.tree.map(jnp.shape, x) for x in (shapes, tree))
    raise ValueError(f"{name} must have the shapes {wanted}, not {found}; {advice}")


def adopted(parts: Parts, state: State) -> State:
    """`state`, marked as this algorithm's."""
    check_made_with(state, parts.made_with)
    return state.replace(made_with=parts.made_with)


def _from_state(parts: Parts, state: State) -> dict[str, Any]:
    if not isinstance(state, State):
        raise TypeError("start_from must be a whole state; for weights alone, use params=")
    check_made_with(state, parts.made_with)
    was_normalized = state.observation_stats is not None
    if was_normalized != parts.options.normalize_observations:
        raise ValueError(
            f"start_from was trained with normalize_observations={was_normalized}, and its weights "
            "expect such inputs: build the algorithm with that too"
        )
    shapes = {"params": parts.policy.shapes, "critic_params": parts.critic and parts.critic.shapes}
    shapes |= jax.eval_shape(lambda: normalizers.initial_statistics(parts.options, parts.task))
    advice = "build the algorithm with the same networks"
    return {
        field: shaped_like(f"start_from.{field}", getattr(state, field), like, advice)
        for field, like in shapes.items()
        if like is not None and getattr(state, field) is not None
    }


def learned_fields(parts: Parts, params: PyTree, start_from: State | None) -> dict[str, Any]:
    """The fields of a new state that `init`'s arguments supply."""
    if start_from is not None and params is not None:
        raise ValueError("give params= or start_from=, and not both")
    if start_from is not None:
        return _from_state(parts, start_from)
    if params is None:
        return {}
    if parts.options.normalize_observations or isinstance(params, State):
        raise ValueError(
            "params= takes weights alone, without the statistics that normalize_observations "
            "feeds them through: pass the whole state, as init(key, start_from=state)"
        )
    return {"params": shaped_like("params", params, parts.policy.shapes)}
