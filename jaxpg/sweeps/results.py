"""What a sweep found: its members, and its settings ranked."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.metrics import Metrics
from jaxpg.algorithms.state import State
from jaxpg.sweeps import statistics
from jaxpg.sweeps.grid import Grid, Setting
from jaxpg.sweeps.population import Outcome


class Member(NamedTuple):
    """One setting trained from one seed."""

    number: int
    setting: Setting
    seed: int
    mean_return: float  # on fresh episodes; minus infinity if it diverged
    diverged: bool  # its last gradient, its weights or its return was not finite
    metrics: Metrics  # one entry per update


class Row(NamedTuple):
    """One setting, over all seeds."""

    setting: Setting
    iqm: float  # the interquartile mean of its members' returns
    low: float  # the ends of that mean's 95% bootstrap interval
    high: float
    solved: float  # the share of members that solved the task; NaN if that is not defined
    diverged: int
    training_return: float  # the mean over updates, which is higher for faster learners
    members: list[Member]

    @property
    def best(self) -> Member:
        return max(self.members, key=lambda member: member.mean_return)

    @property
    def env_steps(self) -> float:
        """What a member took to train, on average."""
        return float(np.mean([x.metrics.env_steps.sum(dtype=np.int64) for x in self.members]))

    @property
    def curves(self) -> np.ndarray:
        """Training returns by seed and update. Where no episode ended, the last one stands."""
        return statistics.carried_forward(_training_returns(self.members))


def _training_returns(members: Sequence[Member]) -> np.ndarray:
    return np.array([member.metrics.episode_return for member in members], float)


def _member(number: int, setting: Setting, seed: int, outcome: Outcome) -> Member:
    numbers = jax.tree.leaves((outcome.state.params, outcome.mean_return))
    diverged = bool(outcome.metrics.skipped[-1]) or not all(np.isfinite(x).all() for x in numbers)
    score = -math.inf if diverged else float(outcome.mean_return)
    return Member(number, setting, seed, score, diverged, outcome.metrics)


def _row(members: list[Member], threshold: float | None) -> Row:
    scores = np.array([member.mean_return for member in members])
    during = statistics.carried_forward(_training_returns(members))
    during = during[np.isfinite(during)]
    return Row(
        members[0].setting,
        float(statistics.interquartile_mean(scores)),
        *statistics.bootstrap_interval(scores),
        solved=math.nan if threshold is None else float(np.mean(scores >= threshold)),
        diverged=sum(member.diverged for member in members),
        training_return=float(during.mean()) if during.size else math.nan,
        members=members,
    )


def _merit(row: Row) -> tuple[float, ...]:
    return row.iqm, -row.diverged, *np.nan_to_num([row.solved, row.training_return], nan=-math.inf)


def label(value: Any) -> str:
    """A swept value in a few characters."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple) and all(isinstance(item, int) for item in value):
        return "x".join(map(str, value)) or "()"
    text = " ".join(str(value).split())
    return text if len(text) <= 30 else f"{text[:27]}..."


def _cells(row: Row, names: Collection[str]) -> dict[str, str]:
    def figure(value: float) -> str:
        return f"{value:.1f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"

    return {
        **{name: label(row.setting.get(name, "-")) for name in names},
        **({"steps": f"{row.env_steps:,.0f}"} if "algo" in names else {}),
        "return": figure(row.iqm),
        "95% interval": "-" if math.isnan(row.low) else f"{figure(row.low)} to {figure(row.high)}",
        "solved": "-" if math.isnan(row.solved) else f"{row.solved:.0%}",
        "in training": "-" if math.isnan(row.training_return) else figure(row.training_return),
        "diverged": str(row.diverged),
        "best member": "-" if row.best.diverged else str(row.best.number),
    }


class Sweep:
    """Printing it shows `ranking` as a table."""

    def __init__(self, grid: Grid, outcomes: list[Outcome]) -> None:
        self.grid, self.seeds = grid, grid.seeds
        self.states = [outcome.state for outcome in outcomes]
        self.members = [_member(i, *grid.member(i), outcome) for i, outcome in enumerate(outcomes)]
        firsts, solved = range(0, len(grid), len(grid.seeds)), grid.preset({}).solved
        rows = [_row(self.members[i : i + len(grid.seeds)], solved) for i in firsts]
        self.ranking = sorted(rows, key=_merit, reverse=True)

    @property
    def best(self) -> Member:
        """The best member of the best setting."""
        return self.ranking[0].best

    def take(self, member: Member | int) -> tuple[Algorithm, State]:
        """A member, or the one with this number, as an ordinary algorithm and its state."""
        number = member.number if isinstance(member, Member) else operator.index(member)
        if not 0 <= number < len(self.members):
            raise ValueError(f"there is no member {number}: choose 0 to {len(self.members) - 1}")
        return self.grid.build(self.members[number].setting), jax.device_put(self.states[number])

    def __repr__(self) -> str:
        rows = [_cells(row, self.grid.axes) for row in self.ranking]
        lines = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
