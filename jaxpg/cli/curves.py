"""Draws learning curves: for several seeds, their mean and its interval."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxpg.cli import figures, output
from jaxpg.cli.series import Series
from jaxpg.runs import log

AXES = {
    "steps": ("env_steps", "environment steps"),
    "seconds": ("seconds", "seconds of training"),
    "updates": ("update", "updates"),
}
_MOST_POINTS = 300
_RESAMPLES = 1000

Curve = tuple[np.ndarray, np.ndarray]


def curve(metrics: log.Columns, x: str, y: str) -> Curve:
    """A long run becomes means over bins of updates, in which each episode counts once."""
    if not metrics.keys() >= {x, y}:
        return np.zeros(0), np.zeros(0)
    values = metrics[y].astype(float)
    is_per_episode = y.startswith("episode_")
    counts = np.nan_to_num(metrics["episodes"], nan=1) if is_per_episode else np.ones(len(values))
    rows = np.flatnonzero((counts > 0) & ~np.isnan(values + metrics[x]))
    edges = np.linspace(0, len(rows), min(len(rows), _MOST_POINTS) + 1).round().astype(int)
    totals, weights = (np.add.reduceat(a[rows], edges[:-1]) for a in (values * counts, counts))
    return metrics[x][rows[edges[1:] - 1]], totals / weights


def mean_and_interval(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the mean, and the ends of its 95% bootstrap interval, as far as the shortest goes."""
    end = min(x[-1] for x, _ in curves)
    start = min(max(x[0] for x, _ in curves), end)
    where = np.unique(np.concatenate([x for x, _ in curves]).clip(start, end))
    if len(where) > _MOST_POINTS:
        where = np.linspace(start, end, _MOST_POINTS)
    values, count = np.array([np.interp(where, *each) for each in curves]), len(curves)
    shares = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count
    return where, values.mean(0), np.quantile(shares @ values, [0.025, 0.975], axis=0)


def draw(series: Sequence[Series], x: str, names: Sequence[str], path: Path) -> None:
    """One panel for each of the metrics `names`, against one of `AXES`."""
    column, x_label = AXES[x]
    title = ", ".join(dict.fromkeys(each.env for each in series))
    if is_grouped := any(each.logs[1:] for each in series):
        title += ": mean over seeds, with a 95% bootstrap interval"
    panels = figures.new_chart(x_label, *(name.replace("_", " ") for name in names), title=title)
    for each in series:
        seeds = f" ({len(each.logs)} seeds)" if each.logs[1:] else ""
        # Matplotlib hides a label that starts with _.
        label = f" {each.label}{seeds}" if is_grouped or series[1:] else None
        for axes, name in zip(panels, names, strict=True):
            each_seeds = (curve(metrics, column, name) for metrics in each.logs)
            found = [points for points in each_seeds if len(points[0])]
            where, mean, ends = mean_and_interval(found) if found else np.zeros((3, 0))
            (line,) = axes.plot(where, mean, label=label, marker="." if len(mean) < 10 else None)
            if found[1:]:
                axes.fill_between(where, *ends, color=line.get_color(), alpha=0.2, linewidth=0)
                if axes is panels[0] and 4 * where[-1] < max(xs[-1] for xs, _ in found):
                    output.note(f"{each.label} ends with its shortest run; --separate shows each")
            if name == "explained_variance":  # one early value far below would flatten the rest
                axes.set_ylim(-1.05, 1.05)
    figures.save_figure(panels[0], path)
