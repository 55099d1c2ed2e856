"""`jaxpg sweep`."""

import csv
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from jaxpg import checks
from jaxpg.cli import environments, figures, output, process, progress
from jaxpg.cli.arguments import Count, Json, OptionalCount, OptionalPath, OptionalReal, Seed
from jaxpg.cli.settings import Settings, choose, parse_grid
from jaxpg.runs.directory import check_can_hold_runs

if TYPE_CHECKING:
    from jaxpg.sweeps import Sweep

Words = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _tables(result: "Sweep") -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """One row per setting, best first; and one per member."""

    def row(record: Any, *names: str) -> dict[str, Any]:
        return record.setting | {name: getattr(record, name) for name in names}

    summary = "iqm", "low", "high", "solved", "diverged", "training_return"
    ranking = [row(x, *summary) | {"best_member": x.best.number} for x in result.ranking]
    members = [
        {"member": x.number} | row(x, "seed", "mean_return", "diverged") for x in result.members
    ]
    return ranking, members


def _draw(result: "Sweep", title: str, path: Path) -> None:
    import numpy as np

    from jaxpg.sweeps import results, statistics

    title += ": interquartile mean, and middle half of the seeds"
    (axes,) = figures.new_chart("updates", "episode return", title=title)
    for row in result.ranking[: len(figures.COLOURS)]:
        curves = row.curves[[not member.diverged for member in row.members]].T
        if curves.size:
            label = ", ".join(f"{name}={results.label(x)}" for name, x in row.setting.items())
            updates = 1 + np.arange(len(curves))
            (line,) = axes.plot(updates, statistics.interquartile_mean(curves), label=label)
            band = np.quantile(curves, [0.25, 0.75], axis=1)
            axes.fill_between(updates, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    figures.save_figure(axes, path)


def _kept(words: list[str], members: int) -> set[int]:
    if "all" in words:
        return set(range(members))
    numbers = {checks.count("--keep", word, least=0) for word in words}
    if numbers and max(numbers) >= members:
        raise ValueError(f"--keep {max(numbers)} is not a member: they are 0 to {members - 1}")
    return numbers


def sweep(
    env: str | None = None,
    *,
    grid: Annotated[Words, Parameter(metavar="NAME=A,B,...")] = None,
    seeds: Count = 8,
    first_seed: Seed = 0,
    updates: OptionalCount = None,
    episodes: OptionalCount = None,
    solved: OptionalReal = None,
    out: OptionalPath = None,
    keep: Annotated[Words, Parameter(metavar="MEMBER")] = None,
    devices: OptionalCount = None,
    json: Json = False,
    settings: Settings | None = None,
) -> None:
    """Train a grid of settings and seeds as one program.

    Args:
        env: A gymnax id, SUITE/ID, or module:function for your own. Default: CartPole-v1.
        grid: Values to try, such as learning_rate=0.01,0.03 hidden=64,64x64
            env_params.gravity=5,10.
        seeds: Seeds per setting.
        first_seed: Where they start.
        updates: How long each member trains. Default: the preset's, or 100.
        episodes: Fresh episodes that score each member. Default: the preset's, or 100.
        solved: The mean return that counts as solved. Default: the preset's.
        out: The directory for the results. Default: a new one under runs/.
        keep: Members to save as runs, by number, or all. The best is always saved.
        devices: Devices to share the members among. Default: all.
    """
    preset, axes = choose(env, settings), parse_grid(grid or [], settings)
    members = seeds * math.prod(map(len, axes.values()))
    kept = _kept(" ".join(keep or []).lower().replace(",", " ").split(), members)
    if out and any(out.glob("*")):
        raise FileExistsError(f"{out} is not empty: choose another")
    chosen = process.local_devices(devices)
    check_can_hold_runs(out or output.RUNS)
    preset = replace(preset, options=preset.keywords(**environments.env_keywords(preset)))

    from jaxpg import sweeps
    from jaxpg.runs import saving

    with progress.display("member", 0, members) as show:
        result = sweeps.sweep(
            preset,
            axes,
            seeds=range(first_seed, first_seed + seeds),
            updates=updates,
            episodes=episodes,
            solved=solved,
            devices=chosen[:devices],
            progress=lambda done, _: show(done, ""),
        )
    ranking, rows = _tables(result)
    if not json:
        print(result)
    out = out or output.new_directory(f"{preset.env}-sweep")
    out.mkdir(parents=True, exist_ok=True)
    _write_csv(out / "ranking.csv", ranking)
    _write_csv(out / "members.csv", rows)
    runs = {f"member-{number}": number for number in sorted(kept)}
    if not result.best.diverged:
        runs["best"] = result.best.number
    for name, number in runs.items():
        saving.save(out / name, *result.take(number))
    _draw(result, preset.env, out / "curves.png")
    if diverged := [str(member.number) for member in result.members if member.diverged]:
        output.note(f"warning: these members diverged: {', '.join(diverged)}")
    if json:
        output.print_json({"out": out, "ranking": ranking, "members": rows})
    else:
        print(
            f"Wrote {', '.join(['ranking.csv', 'members.csv', 'curves.png', *runs][:6])} in {out}."
        )
