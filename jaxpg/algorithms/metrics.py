"""What an update reports."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.algorithms.state import Actors
from jaxpg.collectives import AxisName, global_sum
from jaxpg.returns import Mask, Steps


class Metrics(NamedTuple):
    """What one update reports.

    Args:
        episode_return: The mean over the episodes that ended, in raw rewards. NaN if none did.
        episode_length: Likewise.
        episodes: How many ended.
        env_steps: Steps inside episodes. Padding never counts.
        entropy: The policy's, per step.
        grad_norm: Of the policy's gradient, before clipping.
        skipped: A gradient was not finite, so nothing was learned.
        diagnostics: By name, and each is also an attribute: `value_loss` and `explained_variance`
            wherever there is a critic, and PPO's `approx_kl` and `clip_fraction`.
    """

    episode_return: Array
    episode_length: Array
    episodes: Array
    env_steps: Array
    entropy: Array
    grad_norm: Array
    skipped: Array
    diagnostics: dict[str, Array]

    def __getattr__(self, name: str) -> Array:
        if name not in self.diagnostics:
            raise AttributeError(f"this algorithm reports no {name}")
        return self.diagnostics[name]

    def by_name(self) -> dict[str, Array]:
        """Every metric and diagnostic, in one flat dict."""
        named = self._asdict()
        diagnostics = named.pop("diagnostics")
        return named | diagnostics


class Totals(NamedTuple):
    """Sums over one device's batch."""

    episodes: Array  # that ended
    episode_reward: Array  # over those episodes, parts from earlier updates included
    episode_steps: Array
    env_steps: Array
    entropy: Array


def count_episodes(
    actors: Actors, reward: Steps, ended: Mask
) -> tuple[Actors, tuple[Array, Array, Array]]:
    """Total the episodes that ended in a segment, as `Totals` begins, and carry the rest."""
    time = jnp.arange(1.0, len(reward) + 1)[:, None]
    last_end = jnp.where(ended, time, 0).max(0)

    def split(carried: Array, amounts: Any) -> tuple[Array, Array]:
        complete = jnp.where(time <= last_end, amounts, 0).sum()
        running = jnp.where(time > last_end, amounts, 0).sum(0)
        complete += jnp.where(last_end > 0, carried, 0).sum()
        return complete, running + jnp.where(last_end > 0, 0, carried)

    total_reward, episode_return = split(actors.episode_return, reward)
    total_steps, episode_length = split(actors.episode_length, jnp.ones_like(reward))
    actors = actors.replace(episode_return=episode_return, episode_length=episode_length)
    return actors, (ended.sum(dtype=jnp.int32), total_reward, total_steps)


def summarize(
    totals: Totals,
    grad_norm: Array,
    critic_grad_norm: Array | float,
    axis_name: AxisName,
    diagnostics: dict[str, Array],
) -> Metrics:
    """Means over all devices, as the `diagnostics` already are."""
    totals = global_sum(totals, axis_name)

    def per_episode(total: Array) -> Array:
        return jnp.where(totals.episodes > 0, total / jnp.maximum(totals.episodes, 1), jnp.nan)

    return Metrics(
        episode_return=per_episode(totals.episode_reward),
        episode_length=per_episode(totals.episode_steps),
        episodes=totals.episodes,
        env_steps=totals.env_steps,
        entropy=totals.entropy / totals.env_steps,
        grad_norm=grad_norm,
        skipped=~jnp.isfinite(grad_norm + critic_grad_norm),
        diagnostics=diagnostics,
    )
