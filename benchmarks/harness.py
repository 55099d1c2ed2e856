"""What every benchmark shares: timing that blocks on results, and one report."""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from jaxpg.runs.files import check_writable

ROOT = Path(__file__).parent.parent


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int = 5) -> dict[str, dict[str, Any]]:
    """Per contender: its median `seconds`, its `compile` seconds and its last `result`.

    They take turns, so that a slow spell of the machine falls on all of them. Compilation is
    what the first call, which is not counted, takes beyond the others.
    """

    def turn(function: Callable[[], Any]) -> tuple[float, Any]:
        seconds, result = timed(function)
        # XLA frees its memory after the result is ready, which would stall whoever comes next.
        time.sleep(min(seconds / 4, 2))
        return seconds, result

    first = {name: turn(function)[0] for name, function in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(rounds):
        for name, function in contenders.items():
            seconds, results[name] = turn(function)
            times[name].append(seconds)
    medians = {name: statistics.median(times[name]) for name in contenders}
    return {
        name: {
            "seconds": seconds,
            "compile": max(first[name] - seconds, 0),
            "result": results[name],
        }
        for name, seconds in medians.items()
    }


def in_process(*arguments: Any, python: str = sys.executable, **keywords: Any) -> Any:
    """Run `python -m *arguments`, and parse the JSON that it prints."""
    command = [python, "-m", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT, **keywords)
    return json.loads(output.stdout)


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    libraries = "jaxpg", "jax", "flax", "optax", "gymnax"
    versions = {entry.name: entry.version for entry in metadata.distributions()}
    return {
        "cpu": next(models, platform.processor()),
        "cores": psutil.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{name: versions[name] for name in libraries if name in versions},
    }


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


class Report:
    """Tables of results, printed as they are finished and kept for `--json FILE`.

    Add a benchmark's own arguments to `parser`, and then call `start`.
    """

    def __init__(self, description: str | None) -> None:
        self.parser = argparse.ArgumentParser(description=description)
        self.parser.add_argument("--json", type=Path, metavar="FILE", help="also write JSON here")
        self._console = Console(width=None if sys.stdout.isatty() else 200)

    def start(self) -> argparse.Namespace:
        self._arguments = self.parser.parse_args()
        if self._arguments.json:
            check_writable(self._arguments.json)
        self._data = {"machine": machine()}
        self._console.print(", ".join(f"{k} {v}" for k, v in self._data["machine"].items()))
        return self._arguments

    def table(self, title: str, rows: list[dict[str, Any]]) -> None:
        columns = list(dict.fromkeys(name for row in rows for name in row))
        table = Table(*columns, box=box.MARKDOWN)
        for row in rows:
            table.add_row(*(_cell(row.get(name)) for name in columns))
        self._console.print(f"\n{title}", table)
        self._data[title] = rows
        if self._arguments.json:
            self._arguments.json.parent.mkdir(parents=True, exist_ok=True)
            self._arguments.json.write_text(json.dumps(self._data, indent=1, default=float))
