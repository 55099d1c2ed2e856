"""`jaxpg plot`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jaxpg import checks
from jaxpg.cli import curves, figures, output, series
from jaxpg.cli.arguments import ChartPath
from jaxpg.runs import files, log
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.sweep_directory import SweepDirectory

_MOST_DIRECTORIES = 1000


def _read(paths: list[Path], separate: bool) -> list[series.Series]:
    sweeps = {path: sweep for path in paths if (sweep := SweepDirectory(path)).holds_sweep()}
    found = series.of_runs([RunDirectory(x) for x in paths if x not in sweeps], separate)
    for path, sweep in sweeps.items():
        if not (settings := series.of_sweep(sweep)):
            raise ValueError(f"{path} has no curve yet: no member has finished without diverging")
        for each in settings:
            each = each._replace(label=f"{path}: {each.label}") if paths[1:] else each
            found += [each._replace(logs=[x]) for x in each.logs] if separate else [each]
    return found


def _metrics(found: list[series.Series], typed: list[str]) -> list[str]:
    logged = [n for n in log.FORMATS if any(n in x for each in found for x in each.logs)]
    words = " ".join(typed).replace(",", " ").split()
    names = list(dict.fromkeys(checks.choice("--y", word, log.FORMATS) for word in words))
    if missing := [name for name in names if name not in logged]:
        raise ValueError(f"no run here logs {missing[0]}; choose from {', '.join(logged)}")
    return names or [x for x in ("episode_return", log.EVALUATION, *log.DIAGNOSTICS) if x in logged]


def _check_has_curves(found: list[series.Series], x: str, names: list[str]) -> None:
    for each in found:
        for metrics in each.logs:
            if not len(curves.curve(metrics, x, "update")[0]):
                raise ValueError(f"{each.label} has no {x} to draw against")
        for name in (name for name in names if name.startswith("episode_")):
            if not any(len(curves.curve(metrics, x, name)[0]) for metrics in each.logs):
                raise ValueError(f"{each.label} has no curve yet: no row has an {name}")


def plot(
    directory: Path,
    /,
    *others: Path,
    x: str = "steps",
    y: Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")] = None,
    separate: bool = False,
    out: ChartPath = None,
) -> None:
    """Draw the learning curves of saved runs and sweeps.

    Runs that differ only by their seeds are drawn as a mean, with its 95% interval.

    Args:
        directory: A run's or a sweep's.
        others: More to compare it with.
        x: What to draw against: steps, seconds or updates.
        y: Columns of metrics.csv, each in a panel. Default: the returns, and any diagnostics.
        separate: Draw each run by itself.
        out: The file to write. Default: curve.png in the directory, or for several, a new
            curves.png here.
    """
    x = checks.choice("--x", x, curves.AXES)
    paths = list(dict.fromkeys(path.expanduser() for path in (directory, *others)))
    if len(paths) > _MOST_DIRECTORIES:
        raise ValueError(f"that is {len(paths)} runs, and the limit is {_MOST_DIRECTORIES}")
    found = _read(paths, separate)
    out = out or (output.unused_name(Path("curves.png")) if paths[1:] else paths[0] / "curve.png")
    files.check_writable(out)
    names = _metrics(found, y or [])
    _check_has_curves(found, curves.AXES[x][0], names)
    if len(found) > figures.DISTINCT_LINES:
        output.note(f"with more than {figures.DISTINCT_LINES} curves, there is no legend")
    curves.draw(found, x, names, out)
    print(f"Wrote {out}.")
