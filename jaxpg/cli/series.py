"""Sorts runs, and the members of sweeps, into series that differ only by their seeds."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpg.cli import figures, output
from jaxpg.runs import log
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Record
from jaxpg.runs.sweep_directory import SweepDirectory


class Series(NamedTuple):
    label: str
    env: str
    logs: list[log.Columns]  # one for each seed


def _settings(run: RunDirectory, record: Record) -> dict[str, str]:
    """As text, with the likeliest subjects of a comparison first."""
    found: dict[str, Any] = {"env": record.env, "algo": record.algo} | record.networks
    found |= {name: x for name, x in record.settings().items() if name not in found}
    found |= {"start_from": record.plan.start_from, "start_update": record.plan.start_update}
    if set(record.own) - record.names.keys():  # what has no name cannot be told to be the same
        found["run"] = str(run.path.resolve())
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in found.items()}


def _telling_apart(settings: Sequence[dict[str, str]]) -> list[str]:
    """Names whose values do that. One that adds nothing to those before it is left out."""

    def kinds(names: list[str]) -> int:
        return len({tuple(map(each.get, names)) for each in settings})

    names: list[str] = []
    for name in dict.fromkeys(name for each in settings for name in each):
        if kinds([*names, name]) > kinds(names):
            names.append(name)
    return names


def of_runs(runs: Sequence[RunDirectory], separate: bool) -> list[Series]:
    groups: dict[Any, list[RunDirectory]] = {}
    seen: Counter[Any] = Counter()
    for run in runs:
        settings = tuple(_settings(run, record := run.read_record()).items())
        # A seed that is repeated is no new evidence, so it goes into a series of its own.
        seen[settings, record.plan.seed] += record.plan.seed is not None
        place = run.path if separate else max(seen[settings, record.plan.seed], 1)
        groups.setdefault((settings, place), []).append(run)
    names = _telling_apart([dict(settings) for settings, _ in groups]) or ["algo"]

    def series(settings: dict[str, str], group: list[RunDirectory]) -> Series:
        told = ", ".join(f"{name}={settings[name]}" for name in names if name in settings)
        label = told if group[1:] else str(group[0].path)
        return Series(label, settings["env"], [log.read(run.metrics) for run in group])

    return [series(dict(settings), group) for (settings, _), group in groups.items()]


def of_sweep(directory: SweepDirectory) -> list[Series]:
    """The settings that did best, as many as there are colours, without members that diverged."""
    record = directory.read_record()
    found: dict[int, list[tuple[float, log.Columns]]] = {}
    for number, mean_return, metrics in directory.logs():
        if math.isfinite(mean_return) and not metrics["skipped"][-1]:
            found.setdefault(number // record.seeds, []).append((mean_return, metrics))
    ranked = sorted(found, key=lambda index: (-np.mean([x for x, _ in found[index]]), index))
    if len(ranked) > (most := len(figures.COLOURS)):
        output.note(f"the chart shows the best {most} of the {len(ranked)} settings")
    first = record.presets[0]
    return [
        Series(record.labels[index] or first.algo, first.env, [x for _, x in found[index]])
        for index in sorted(ranked[:most])
    ]
