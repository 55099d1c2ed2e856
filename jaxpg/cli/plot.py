"""`jaxpg plot`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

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


def _curve(run: RunDirectory, metrics: log.Columns, x: str, y: str) -> tuple[Any, Any]:
    """A long run is drawn as means over bins of updates, in which each episode counts once."""
    import numpy as np

    if np.isnan(metrics[x]).all():
        raise ValueError(f"{run.metrics} has no {x} to draw against")
    values = metrics.get(y, metrics[x] * np.nan)
    is_per_episode = y.startswith("episode_")
    counts = np.nan_to_num(metrics["episodes"], nan=1) if is_per_episode else np.ones(len(values))
    rows = np.flatnonzero((counts > 0) & ~np.isnan(values + metrics[x]))
    if is_per_episode and not len(rows):
        raise ValueError(f"{run.path} has no curve yet: no row has an {y}")
    bins = np.array_split(rows, min(len(rows), _MOST_POINTS)) if len(rows) else []
    means = [np.average(values[some], weights=counts[some]) for some in bins]
    return metrics[x][[some[-1] for some in bins]], means


def plot(
    directory: RunPath,
    /,
    *others: RunPath,
    x: str = "steps",
    y: Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")] = None,
    out: ChartPath = None,
) -> None:
    """Draw the learning curves of saved runs.

    Args:
        others: More runs to compare it with.
        x: What to draw against: steps, seconds or updates.
        y: Columns of metrics.csv, each in a panel. Default: episode_return, and any diagnostics.
        out: The file to write. Default: curve.png in the run, or curves.png here for several.
    """
    column, x_label = _AXES[checks.choice("--x", x, _AXES)]
    runs = [RunDirectory(path) for path in (directory, *others)]
    title = ", ".join(dict.fromkeys(run.read_record().env for run in runs))
    logs = [log.read(run.metrics) for run in runs]
    logged = [name for name in log.FORMATS if any(name in metrics for metrics in logs)]
    names = [
        checks.choice("--y", word, log.FORMATS)
        for word in " ".join(y or []).replace(",", " ").split()
    ]
    if missing := [name for name in names if name not in logged]:
        raise ValueError(f"no run here logs {missing[0]}; choose from {', '.join(logged)}")
    names = names or ["episode_return", *(name for name in log.DIAGNOSTICS if name in logged)]
    panels = figures.new_chart(x_label, *(name.replace("_", " ") for name in names), title=title)
    for run, metrics in zip(runs, logs, strict=True):
        label = f" {run.path}" if others else None  # Matplotlib hides a label that starts with _
        for axes, name in zip(panels, names, strict=True):
            where, means = _curve(run, metrics, column, name)
            axes.plot(where, means, label=label, marker="." if len(means) < 10 else None)
            if name == "explained_variance":  # one early value far below would flatten the rest
                axes.set_ylim(-1.05, 1.05)
    out = out or (Path("curves.png") if others else runs[0].path / "curve.png")
    figures.save_figure(panels[0], out)
    print(f"Wrote {out}.")
