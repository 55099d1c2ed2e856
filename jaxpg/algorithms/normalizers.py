"""Keeps the running statistics in a state up to date, and applies them."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from jaxpg import normalization
from jaxpg.algorithms.state import State
from jaxpg.backends import Backend
from jaxpg.collectives import AxisName
from jaxpg.envs.task import Task
from jaxpg.masks import mask_leaves
from jaxpg.models import Model
from jaxpg.models.policy import Policy
from jaxpg.models.protocol import Preprocessed
from jaxpg.options import Options
from jaxpg.returns import Mask, Steps
from jaxpg.rollout import Trajectory


def initial_statistics(options: Options, task: Task) -> dict[str, PyTree]:
    """Those that the options ask for, by their field in the state."""
    statistics: dict[str, PyTree] = {}
    if options.normalize_observations:
        shapes, masks = task.observation_shape, options.mask_actions and task.discrete
        kinds = zip(task.encodings.categories, mask_leaves(shapes), strict=True)
        left_alone = [labels or (is_mask and masks) for labels, is_mask in kinds]
        statistics["observation_stats"] = normalization.start_observations(shapes, left_alone)
    if options.scale_rewards:
        statistics["reward_stats"] = normalization.RunningMoments.start()
    return statistics


def with_normalized_observations(model: Model, statistics: PyTree) -> Model:
    if statistics is None:
        return model
    if isinstance(model, Policy):  # which reads its mask from the raw observation
        return replace(model, model=with_normalized_observations(model.model, statistics))
    return Preprocessed(model, partial(normalization.normalize, statistics))


def add_observations(state: State, played: Trajectory, axis_name: AxisName) -> State:
    if state.observation_stats is None:
        return state
    statistics = normalization.update_observations(
        state.observation_stats, played.observation, played.mask, axis_name
    )
    return state.replace(observation_stats=statistics)


def scale_rewards(
    state: State,
    played: Trajectory,
    ended: Mask,
    gamma: ArrayLike,
    axis_name: AxisName,
    backend: Backend,
) -> tuple[State, Steps]:
    """The state with these rewards in its statistics, and the rewards to learn from."""
    if state.reward_stats is None:
        return state, played.reward
    actors, reward = state.actors, played.reward
    carried = actors.discounted_return if actors else jnp.zeros(reward.shape[1])
    so_far = normalization.discounted_so_far(reward, ended, gamma, carried, backend)
    statistics = state.reward_stats.updated(so_far, played.mask, axis_name)
    if actors:
        actors = actors.replace(discounted_return=jnp.where(ended[-1], 0, so_far[-1]))
    state = state.replace(reward_stats=statistics, actors=actors)
    return state, normalization.scale(statistics, reward)
