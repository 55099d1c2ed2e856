"""Trains a grid of settings, times seeds, as populations, and ranks the settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxpg import checks
from jaxpg.presets import Preset
from jaxpg.sweeps import population
from jaxpg.sweeps.grid import Grid
from jaxpg.sweeps.results import Member, Row, Sweep

__all__ = ["Member", "Row", "Sweep", "sweep"]


def sweep(
    env: str | Preset | Any,
    grid: Mapping[str, Any] | None = None,
    *,
    algo: str | None = None,
    seeds: int | Iterable[int] = 8,
    updates: int | None = None,
    episodes: int | None = None,
    solved: float | None = None,
    devices: Sequence[Any] | None = None,
    max_bytes: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Sweep:
    """Train every combination of the values in `grid` once per seed.

    Args:
        env: An id, an environment, or a `jaxpg.preset`, which then supplies the
            algorithm, its options, `updates`, `episodes` and `solved`. A list of presets compares
            their algorithms.
        grid: Lists of values by option, such as `{"learning_rate": [0.01, 0.03]}`. A field of
            the environment's parameters is named like `"env_params.gravity"`. With "algo" among
            them, an option applies to those algorithms that have it.
        algo: "reinforce" (the default), "a2c" or "ppo".
        seeds: How many seeds, counting from 0, or the seeds themselves.
        updates: How long each member trains.
        episodes: How many fresh episodes score each member.
        solved: The mean return at which a member has solved the task.
        devices: Those to share the members among. Default: all local ones.
        max_bytes: The memory for members that train at once, per accelerator or for all CPU
            devices together. Default: a quarter of what there is.
        progress: Called with the number of members trained so far, and their total.
        **options: The algorithm's options that all members share.

    Example:
        >>> grid = {"learning_rate": [0.0, 0.02]}
        >>> jaxpg.sweep("CartPole-v1", grid, seeds=2, updates=10, num_envs=16).best.setting
        {'learning_rate': 0.02}
    """
    plan = Grid.of(
        env, algo, grid, seeds, options, updates=updates, episodes=episodes, solved=solved
    )
    budget = None if max_bytes is None else checks.count("max_bytes", max_bytes)
    return Sweep(plan, population.train(plan, population.cohorts(plan, devices, budget), progress))
