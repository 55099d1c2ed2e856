"""What a figure was measured on, and how figures are shown."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from rich import box
from rich.table import Table
from rich.text import Text

from jaxpg.backends import devices


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    libraries = "jaxpg", "jax", "flax", "optax", "gymnax", "llvmlite"
    versions = {entry.name: entry.version for entry in metadata.distributions()}
    return {
        "cpu": next(models, platform.processor()),
        "cores": psutil.cpu_count(),
        "device": devices.name(devices.target()),
        "python": platform.python_version(),
        **{name: versions[name] for name in libraries if name in versions},
    }


def in_one_line(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def as_table(rows: list[dict[str, Any]]) -> Table:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(_cell(row.get(name))) for name in columns))
    return table
