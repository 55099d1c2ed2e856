"""A run's `metrics.csv`: one row per update.

People open it in spreadsheets and save it again, and releases add metrics. So columns are found
by name, and what is not understood is kept.
"""

import csv
import io
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpg.runs.files import replace_whole

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Columns = Mapping[str, np.ndarray]

DIAGNOSTICS = "value_loss", "explained_variance", "approx_kl", "clip_fraction"
EVALUATION = "eval_return"  # its cell is empty where there was none
OPTIONAL = *DIAGNOSTICS, EVALUATION
# `env_steps` and `seconds` are running totals. The last is one digit, so it cannot be torn.
FORMATS = {
    "update": "%d",
    "env_steps": "%d",
    "seconds": "%.6f",
    "episode_return": "%.9g",
    "episode_length": "%.9g",
    "episodes": "%d",
    "entropy": "%.9g",
    "grad_norm": "%.9g",
    **dict.fromkeys(DIAGNOSTICS, "%.9g"),
    EVALUATION: "%s",
    "skipped": "%d",
}
_HEADER = ",".join(name for name in FORMATS if name not in OPTIONAL)
_SEPARATORS = ",;\t"
_ENCODING = "utf-8"
_ERRORS = "surrogateescape"  # notes in another encoding pass through unchanged


def _unreadable(path: Path, cause: object) -> ValueError:
    return ValueError(f"cannot read {path}: {cause}. It is unchanged: mend it, or move it away")


def _with_decimal_points(column: "Series") -> "Series":
    """From decimal commas, beside which a point in a whole number only groups its digits."""
    if FORMATS[column.name] == "%d":
        column = column.str.replace(".", "")
    return column.str.replace(",", ".")


def _cells(path: Path, optional: Collection[str] = ()) -> "DataFrame":
    """Every whole row as text, by line number: jaxpg's columns, in order, and then any others."""
    import pandas as pd

    text = path.read_text("utf-8-sig", _ERRORS) if path.exists() else ""
    if _HEADER.startswith(text):  # its first line was never finished
        text = _HEADER + "\n"
    header, _, _ = text.partition("\n")
    separator = max(_SEPARATORS, key=header.count)
    titles = next(csv.reader([header], delimiter=separator), [])
    names = ["_".join(title.lower().split()) for title in titles]
    if "update" not in names:
        raise _unreadable(path, "its first line names no column update")
    whole, _, last = text.rpartition("\n")
    if last.count(separator) < max(i for i, name in enumerate(names) if name in FORMATS):
        text = whole  # the last line is empty, or was torn while it was written
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            encoding_errors=_ERRORS,
        )
    except ValueError as error:
        raise _unreadable(path, str(error).strip()) from error

    table = table.iloc[1:].set_axis(table.index[1:] + 1)
    table = table.loc[["".join(row).strip() != "" for row in table.to_numpy().tolist()]]
    ours = {name: names.index(name) for name in FORMATS if name in names}
    known = table[list(ours.values())].set_axis(list(ours), axis=1)
    if separator != "," and known.map(lambda cell: "," in cell).any(axis=None):
        known = known.apply(_with_decimal_points)
    others = table.drop(columns=list(ours.values())).rename(columns=dict(enumerate(titles)))
    wanted = [x for x in FORMATS if x not in OPTIONAL or x in ours or x in optional]
    return pd.concat([known.reindex(columns=wanted, fill_value=""), others], axis=1)


def _numbers(path: Path, cells: "DataFrame", name: str) -> np.ndarray:
    """One of jaxpg's columns. An empty cell is NaN, except that every row needs its update."""
    column = cells.iloc[:, list(cells).index(name)]

    def parse(line: int, cell: str) -> float:
        try:
            number = float(cell.strip() or "nan")
            if name != "update" or number.is_integer():
                return number
        except ValueError:
            pass
        raise _unreadable(path, f"line {line} has {cell!r} for {name}")

    return np.fromiter(map(parse, column.index.tolist(), column.tolist()), float, len(column))


def rewind(path: Path, updates: int, optional: Collection[str] = ()) -> float:
    """Drop the rows after this update, and ready the file for `append` with these columns too.

    Returns the seconds of training so far.
    """
    cells = _cells(path, optional)
    numbers = _numbers(path, cells, "update")
    order = numbers.argsort(kind="stable")
    kept = cells.iloc[order[numbers[order] <= updates]]
    seconds = np.nanmax(_numbers(path, kept, "seconds"), initial=0)
    content = kept.to_csv(index=False, lineterminator="\n").encode(_ENCODING, _ERRORS)
    if not path.exists() or path.read_bytes() != content:
        replace_whole(path, content)
    return float(seconds)


def numbered(
    metrics: Mapping[str, Any], updates: int = 0, env_steps: int = 0
) -> dict[str, np.ndarray]:
    """The columns for consecutive updates' metrics, which follow so many updates and steps."""
    totals = env_steps + metrics["env_steps"].cumsum(dtype=np.int64)
    return {**metrics, "update": updates + 1 + np.arange(len(totals)), "env_steps": totals}


def append(path: Path, columns: Columns) -> None:
    names = [name for name in FORMATS if name in columns]
    cells = {name: columns[name].tolist() for name in names}
    if EVALUATION in cells:
        cells[EVALUATION] = ["" if math.isnan(x) else f"{x:.9g}" for x in cells[EVALUATION]]
    rows = zip(*cells.values(), strict=True)
    with path.open("r+", encoding=_ENCODING, errors=_ERRORS, newline="") as file:
        formats = {name: FORMATS[name] for name in names}
        template = ",".join(formats.pop(title, "") for title in next(csv.reader(file))) + "\n"
        file.seek(0, os.SEEK_END)
        file.writelines(template % row for row in rows)


def sync(path: Path) -> None:
    with path.open("a") as file:
        os.fsync(file)


def read(path: Path) -> Columns:
    """Every whole row, in the order of the updates. The file may be growing."""
    cells = _cells(path)
    if cells.empty:
        raise ValueError(f"{path.parent} has no metrics yet")
    columns = {name: _numbers(path, cells, name) for name in FORMATS if name in cells}
    order = columns["update"].argsort(kind="stable")
    return {name: column[order] for name, column in columns.items()}
