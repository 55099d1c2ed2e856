"""A run's `metrics.csv`: one row per update."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

Columns = Mapping[str, np.ndarray]

# `env_steps` and `seconds` are running totals.
FORMATS = {
    "update": "%d",
    "env_steps": "%d",
    "seconds": "%.6f",
    "episode_return": "%.9g",
    "episode_length": "%.9g",
    "episodes": "%d",
    "entropy": "%.9g",
    "grad_norm": "%.9g",
    "skipped": "%d",
}


def rewind(path: Path, updates: int) -> float:
    """Drop what follows this update's row, a torn line included. Returns that row's seconds."""
    seconds = 0.0
    path.touch()
    with path.open("r+b") as file:
        if not file.readline().endswith(b"\n"):
            file.seek(0)
            file.write(",".join(FORMATS).encode() + b"\n")
        end = file.tell()
        for line in file:
            number, *cells = line.split(b",")
            if not line.endswith(b"\n") or (number.isdigit() and int(number) > updates):
                break
            end, seconds = end + len(line), float(cells[1]) if number.isdigit() else seconds
        file.truncate(end)
    return seconds


def append(path: Path, columns: Columns) -> None:
    template = ",".join(FORMATS.values()) + "\n"
    rows = zip(*(columns[name].tolist() for name in FORMATS), strict=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(template % row for row in rows)


def sync(path: Path) -> None:
    with path.open("a") as file:
        os.fsync(file)


def read(path: Path) -> Columns:
    """Every whole row. The file may be growing."""
    lines = path.read_text("utf-8-sig").split("\n")[1:-1] if path.exists() else []
    if not lines:
        raise ValueError(f"{path.parent} has no metrics yet")
    try:
        return dict(zip(FORMATS, np.loadtxt(lines, delimiter=",", ndmin=2).T, strict=True))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
