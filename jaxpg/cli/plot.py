"""`jaxpg plot`."""

from pathlib import Path

from jaxpg import checks
from jaxpg.cli import figures
from jaxpg.cli.arguments import ChartPath, RunPath
from jaxpg.runs import log
from jaxpg.runs.directory import RunDirectory

_AXES = {
    "steps": ("env_steps", "environment steps"),
    "seconds": ("seconds", "seconds of training"),
    "updates": ("update", "updates"),
}
_MOST_POINTS = 300


def plot(directory: RunPath, /, *others: RunPath, x: str = "steps", out: ChartPath = None) -> None:
    """Draw the learning curves of saved runs.

    Args:
        others: More runs to compare it with.
        x: What to draw the return against: steps, seconds or updates.
        out: The file to write. Default: curve.png in the run, or curves.png here for several.
    """
    import numpy as np

    column, x_label = _AXES[checks.choice("--x", x, _AXES)]
    runs = [RunDirectory(path) for path in (directory, *others)]
    names = dict.fromkeys(run.read_record().env for run in runs)
    (axes,) = figures.new_chart(x_label, "episode return", title=", ".join(names))
    for run in runs:
        metrics = log.read(run.metrics)
        returns, counts = metrics["episode_return"], np.nan_to_num(metrics["episodes"], nan=1)
        if np.isnan(metrics[column]).all():
            raise ValueError(f"{run.metrics} has no {column} to draw against")
        ended = np.flatnonzero((counts > 0) & ~np.isnan(returns + metrics[column]))
        if not len(ended):
            raise ValueError(f"{run.path} has no curve yet: no row has an episode_return")
        # A long run is drawn as means over bins of updates, in which each episode counts once.
        bins = np.array_split(ended, min(len(ended), _MOST_POINTS))
        means = [np.average(returns[some], weights=counts[some]) for some in bins]
        where = metrics[column][[some[-1] for some in bins]]
        label = f" {run.path}" if others else None  # Matplotlib hides a label that starts with _
        axes.plot(where, means, label=label, marker="." if len(bins) < 10 else None)
    out = out or (Path("curves.png") if others else runs[0].path / "curve.png")
    figures.save_figure(axes, out)
    print(f"Wrote {out}.")
