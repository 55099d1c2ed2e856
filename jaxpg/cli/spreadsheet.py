"""Cells and numbers, as spreadsheets write them to CSV in any locale."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_SEPARATORS = "\t;,| "  # of those that fit equally well, the first is taken
_SAMPLE = 100_000  # the last characters, which choose the separator
_GROUPING = {".": ",' ", ",": ".' "}  # what may group digits, by the decimal mark
_TIDY = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | dict.fromkeys("$€£¥", "")
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'"}
)
_NUMBERS = {
    mark: re.compile(
        rf"[-+]? *(\d+|[1-9]\d?\d?(?P<by>[{by}])\d{{3}}((?P=by)\d{{3}})*|(?=[{mark}]\d))"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, by in _GROUPING.items()
}


class Row(NamedTuple):
    number: int  # from 1, as a spreadsheet shows it
    cells: list[str]


def column_name(index: int) -> str:
    """A, B, ..., Z, AA, ..."""
    higher, letter = divmod(index, 26)
    return (column_name(higher - 1) if higher else "") + chr(ord("A") + letter)


def cell_error(row: Row, index: int, complaint: str) -> ValueError:
    text = row.cells[index]
    holds = f"holds {text!r:.40}" if text else "is empty"
    where = f"{column_name(index)}{row.number} (row {row.number}, column {index + 1})"
    return ValueError(f"cell {where} {holds}, {complaint}")


def decoded(content: bytes) -> str:
    """Bytes that are not UTF-8 are kept, for `check_is_text` to find in their cells."""
    if b"\0" in content[:1000]:
        raise ValueError("from cell A1 on, it is not UTF-8 text: save it as CSV UTF-8")
    return content.decode("utf-8-sig", "surrogateescape")


def check_is_text(rows: Sequence[Row]) -> None:
    for row in rows:
        for index, cell in enumerate([] if "".join(row.cells).isascii() else row.cells):
            if re.search("[\udc80-\udcff]", cell):
                raise cell_error(row, index, "which is not UTF-8: save the file as CSV UTF-8")


@lru_cache(4096)
def number(text: str, mark: str) -> float | None:
    """What a cell shows, with this decimal mark. 50% is 0.5, and (2) is -2."""
    text, factor = text.translate(_TIDY).strip(), 1.0
    if text[:1] == "(" and text[-1:] == ")":
        text, factor = text[1:-1].strip(), -1.0
    if text[-1:] == "%":
        text, factor = text[:-1].strip(), factor / 100
    if not (match := _NUMBERS[mark].fullmatch(text)):
        return None
    value = factor * float(text.replace(match["by"] or " ", "").replace(" ", "").replace(mark, "."))
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return any(number(text, mark) is not None for mark in _GROUPING)


def _reader(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def separator_of(text: str) -> str:
    """The one that gives the most numbers and the fewest scraps, after cells that may be labels."""
    sample = text[-_SAMPLE:]
    if sample != text:  # so that it does not begin inside quotes
        sample = sample.partition("\n")[2].strip() or sample

    def fit(separator: str) -> tuple[int, bool]:
        cells = (cell.strip() for row in _reader(sample, separator) for cell in row[1:])
        score = sum(is_number(cell) or -bool(re.search(r"\d[\t;,|]", cell)) for cell in cells)
        return max(score, 0), separator in sample

    return max(_SEPARATORS, key=fit)


def rows(text: str, separator: str, most_cells: int) -> list[Row]:
    """Those that are not empty, stripped, and padded to one length."""
    found, width, place = [], 0, 0
    try:
        for place, cells in enumerate(_reader(text, separator), 1):
            if any(cells := [cell.strip() for cell in cells]):
                found.append(Row(place, cells))
                if len(found) * (width := max(width, len(cells))) > most_cells:
                    raise ValueError(f"it has more than the limit of {most_cells:,} cells")
    except csv.Error as error:
        raise ValueError(f"row {place + 1} is not CSV: {error}") from error
    if not found:
        raise ValueError("it is empty")
    return [Row(row.number, row.cells + [""] * (width - len(row.cells))) for row in found]


def _leading_numbers(cells: list[str], mark: str) -> list[Any]:
    """As far as the first cell that is not one."""
    # Without symbols or groups of digits, `float` agrees with `number`, and is much faster.
    if re.fullmatch(f"[-+eE0-9{mark}]*", "".join(cells)):
        with suppress(ValueError):
            if np.isfinite(values := [float(cell.replace(mark, ".")) for cell in cells]).all():
                return values
    return list(itertools.takewhile(lambda x: x is not None, (number(x, mark) for x in cells)))


def numbers(body: Sequence[Row], columns: range, separator: str, mark: str | None) -> np.ndarray:
    """These cells, all with one decimal mark. Unless that is given, they must show which."""
    cells = [cell for row in body for cell in row.cells[columns.start : columns.stop]]

    def error(place: int, complaint: str) -> ValueError:
        return cell_error(body[place // len(columns)], columns[place % len(columns)], complaint)

    usual, other = ",." if separator == ";" else ".,"
    values = _leading_numbers(cells, mark or usual)
    if not mark and any(other in cell for cell in cells):
        if len(values) == len(second := _leading_numbers(cells, other)) == len(cells):
            place = next(place for place, cell in enumerate(cells) if other in cell)
            both = f"{values[place]:g} or {second[place]:g}"
            raise error(place, f"which may be {both}: pass --decimal point or --decimal comma")
        values = max(values, second, key=len)
    if (place := len(values)) < len(cells):
        is_mixed = is_number(cells[place])
        raise error(place, "with another decimal mark" if is_mixed else "where a number should be")
    return np.array(values).reshape(len(body), len(columns))
