"""What `sweep` and `resume` share: training a sweep's unfinished members, and its results."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxpg.cli import curves, driver, output, own_code, process, progress, reopening, series
from jaxpg.runs import files, log
from jaxpg.runs.directory import RunDirectory, check_can_hold_runs
from jaxpg.runs.record import Plan, Record
from jaxpg.runs.sweep_directory import SweepDirectory, SweepRecord

if TYPE_CHECKING:
    from jaxpg.sweeps import Sweep

Rows = list[dict[str, Any]]


def reopened(directory: SweepDirectory, code: reopening.OwnCode | None) -> SweepRecord:
    """Its record, once all of the user's own code in it has been named again."""
    record = directory.read_record()
    stored = own_code.names_in(record.presets[0])
    named = reopening.names_given(code, stored, record.presets[0].env)
    reopening.require_names(stored, stored, named)
    if changed := [kind for kind in stored if named[kind] != stored[kind]]:
        raise ValueError(f"this sweep's {changed[0]} is {stored[changed[0]]}: name it just so")
    return record


def _tables(result: "Sweep") -> tuple[Rows, Rows]:
    """One row per setting, best first; and one per member."""

    def row(record: Any, *names: str) -> dict[str, Any]:
        setting = {name: record.setting.get(name) for name in result.grid.axes}
        return setting | {name: getattr(record, name) for name in names}

    summary = "iqm", "low", "high", "solved", "diverged", "training_return"
    ranking = [
        row(x, *summary) | {"best_member": x.best.number, "env_steps": x.env_steps}
        for x in result.ranking
    ]
    members = [
        {"member": x.number} | row(x, "seed", "mean_return", "diverged") for x in result.members
    ]
    return ranking, members


def _write_csv(path: Path, rows: Rows) -> None:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    files.replace_whole(path, text.getvalue().encode())


def _save_member(run: RunDirectory, result: "Sweep", number: int, names: dict[str, str]) -> None:
    from jaxpg.runs import checkpoints

    member, (algo, state) = result.members[number], result.take(number)
    preset = result.grid.preset(member.setting)
    with run.locked():
        run.write_record(Record.of(algo, Plan(preset.updates, member.seed, preset.episodes), names))
        log.rewind(run.metrics, 0, member.metrics.diagnostics)
        log.append(run.metrics, log.numbered(member.metrics.by_name()))
        run.discard_after(-1)
        run.write_checkpoint(checkpoints.to_arrays(state))


def _write_results(
    directory: SweepDirectory, result: "Sweep", kept: Iterable[int], names: dict[str, str]
) -> list[str]:
    """Those that are there already are whole, and may have been edited, so they are left."""
    tables = dict(zip(("ranking.csv", "members.csv"), _tables(result), strict=True))
    for name, rows in tables.items():
        if not (directory.path / name).exists():
            _write_csv(directory.path / name, rows)
    runs = {} if result.best.diverged else {"best": result.best.number}
    runs |= {f"member-{number}": number for number in kept}
    for name, number in runs.items():
        if not (run := RunDirectory(directory.path / name)).checkpoints():
            _save_member(run, result, number, names)
    if not (chart := directory.path / "curves.png").exists():
        curves.draw(series.of_sweep(directory), "steps", ["episode_return"], chart)
    return [*tables, chart.name, *runs]


def carry_out(record: SweepRecord, out: Path | None, devices: int | None, json: bool) -> None:
    if out:
        SweepDirectory(out).refuse_if_taken(record)
    chosen = process.local_devices(devices)[:devices]

    from jaxpg.sweeps import Sweep, population, results
    from jaxpg.sweeps.grid import Grid

    seeds = range(record.first_seed, record.first_seed + record.seeds)
    grid = Grid.of(list(map(own_code.with_objects, record.presets)), None, record.grid, seeds, {})
    kept = range(len(grid)) if record.keep is None else sorted(set(record.keep))
    if kept and kept[-1] >= len(grid):
        raise ValueError(f"--keep {kept[-1]} is not a member: they are 0 to {len(grid) - 1}")
    check_can_hold_runs(out or output.RUNS)
    cohorts = population.cohorts(grid, chosen, None, is_stored=True)
    labels = [", ".join(f"{n}={results.label(x)}" for n, x in s.items()) for s in grid.settings]
    names = own_code.names_in(record.presets[0])
    directory = SweepDirectory(out or output.new_directory(f"{record.presets[0].env}-sweep"))
    with files.locked(directory.path), driver.stopping_on_sigterm():
        directory.refuse_if_taken(record)
        directory.write_record(replace(record, labels=labels))
        if done := sum(map(len, directory.finished(range(len(grid))))):
            output.note(f"{done} of {len(grid)} members had already finished")
        try:
            with progress.display("member", done, len(grid)) as show:
                outcomes = population.train(grid, cohorts, lambda n, _: show(n, ""), directory)
            written = _write_results(directory, result := Sweep(grid, outcomes), kept, names)
        except (KeyboardInterrupt, SystemExit):
            resume = driver.command("resume", directory.path, names)
            output.note(f"stopped, and finished members are saved; carry on with: {resume}")
            raise
    if diverged := [str(member.number) for member in result.members if member.diverged]:
        output.note(f"warning: these members diverged: {', '.join(diverged)}")
    if json:
        ranking, members = _tables(result)
        output.print_json({"out": directory.path, "ranking": ranking, "members": members})
    else:
        print(result)
        print(f"See {', '.join(written[:6])} in {directory.path}.")
