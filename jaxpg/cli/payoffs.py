"""Finds a game's payoffs and labels in a CSV file."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpg.cli import output, spreadsheet
from jaxpg.cli.spreadsheet import Row, cell_error, is_number
from jaxpg.runs import files

LABELS = {
    "both": (True, True),
    "rows": (True, False),
    "columns": (False, True),
    "none": (False, False),
}
_MOST_MEGABYTES, _MOST_CELLS = 120, 5_000_000
_TOTALS = "total", "totals", "grand total", "sum", "mean", "average"


class Table(NamedTuple):
    payoff: np.ndarray
    row_labels: list[str]
    column_labels: list[str]


class _Layout(NamedTuple):
    header: Row | None  # the columns' labels
    body: Sequence[Row]
    left: int  # the column of the rows' labels, or else of the first payoffs
    right: int


def _filled(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row.cells) if cell]


def _numbers_in(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def _is_mostly_text(cells: Sequence[str]) -> bool:
    return 2 * (sum(map(bool, cells)) - _numbers_in(cells)) > len(cells)


def _counts_up(cells: Sequence[str], least: int) -> bool:
    """As the labels that a program makes do."""
    counts = ([str(first + place) for place in range(len(cells))] for first in (0, 1))
    return len(cells) >= least and list(cells) in counts


def _under_titles(rows: Sequence[Row]) -> _Layout:
    """Its header, if it has one, is of text alone."""
    width = statistics.median_high(len(_filled(row)) for row in rows[-5:])
    places = (place for place, row in enumerate(rows) if 2 * _numbers_in(row.cells) >= width)
    first = next(places, len(rows) - 1)
    left = min(_filled(row)[0] for row in rows[first:])

    def spans(row: Row) -> bool:
        lacks_corner = _filled(row) == list(range(left, left + max(width - 1, 2)))
        return lacks_corner or 2 * sum(index > left for index in _filled(row)) >= width

    headers = [
        place for place, row in enumerate(rows[:first]) if not _numbers_in(row.cells) and spans(row)
    ]
    # A row of text under the header may be a row of bad payoffs, unless it has no label.
    if headers := headers[:1] + [place for place in headers if not rows[place].cells[left]]:
        most_varied = max(reversed(headers), key=lambda place: len(set(rows[place].cells) - {""}))
        header, body = rows[most_varied], rows[headers[-1] + 1 :]
    else:
        start = next((place for place, row in enumerate(rows) if _numbers_in(row.cells)), first)
        header, body = None, rows[start:]
    right = max(_filled(row)[-1] for row in [*body, header or body[0]]) + 1
    return _Layout(header, body, left, right)


def _starts_with_labels(layout: _Layout) -> bool:
    """Whether the body's first row holds labels, though there are numbers among them."""
    corner, *top = layout.body[0].cells[layout.left : layout.right]
    side = [row.cells[layout.left] for row in layout.body[1:]]
    if is_number(corner) or not side:
        return False
    is_numbered = _counts_up(top, 2) and _counts_up(side, 2)
    is_corner = "\\" in corner or (not corner and _is_mostly_text(side))  # as in me\you
    return is_corner or is_numbered or _is_mostly_text(top)


def _has_row_labels(layout: _Layout) -> bool:
    header, body, left, right = layout
    corner, *top = header.cells[left:right] if header else ["none"]
    is_implied = not corner or "\\" in corner or (_counts_up(top, 2) and not is_number(corner))
    return right - left > 1 and (is_implied or _is_mostly_text([row.cells[left] for row in body]))


def _column_labels(header: Row | None, columns: range) -> list[str]:
    if header is None:
        return [""] * len(columns)
    lacks_corner = _filled(header) == [index - 1 for index in columns]  # as R writes it
    return [header.cells[index - lacks_corner] for index in columns]


def _warn_of_doubts(table: Table, body: Sequence[Row], columns: range) -> None:
    top = body[0].cells[columns.start : columns.stop]
    side = [row.cells[columns.start] for row in body]
    edges = ("row", top, table.column_labels), ("column", side, table.row_labels)
    for edge, cells, labels in edges:
        if _counts_up(cells, 3) and not any(labels):
            output.note(
                f"warning: the first {edge} counts up, and is read as payoffs: see --labels"
            )
        if labels[-1].lower() in _TOTALS:
            output.note(f"warning: {labels[-1]!r} is read as an action: delete it if it is a total")


def _table(text: str, labels: str | None, mark: str | None) -> Table:
    separator = spreadsheet.separator_of(text)
    layout = _under_titles(spreadsheet.rows(text, separator, _MOST_CELLS))
    if not layout.header and (LABELS[labels][1] if labels else _starts_with_labels(layout)):
        layout = layout._replace(header=layout.body[0], body=layout.body[1:])
    header, body, left, right = layout
    has_row_labels = LABELS[labels][0] if labels else _has_row_labels(layout)
    if not (body and (columns := range(left + has_row_labels, right))):
        raise ValueError("it has labels, but no payoffs")
    spreadsheet.check_is_text([header, *body] if header else body)
    if not (labels or header or has_row_labels or is_number(body[0].cells[left])):
        raise cell_error(body[0], left, "where a number should be; for labels, pass --labels both")
    row_labels = [row.cells[left] if has_row_labels else "" for row in body]
    payoff = spreadsheet.numbers(body, columns, separator, mark)
    table = Table(payoff, row_labels, _column_labels(header, columns))
    if not labels:
        _warn_of_doubts(table, body, columns)
    return table


def read(path: Path, labels: str | None = None, mark: str | None = None) -> Table:
    """`labels` is one of `LABELS`, and `mark` the decimal one. Unlabelled actions are numbered."""
    content = files.read_at_most(path, _MOST_MEGABYTES)
    with files.reading(path):
        payoff, *sides = _table(spreadsheet.decoded(content), labels, mark)
    return Table(payoff, *([x or str(i) for i, x in enumerate(side, 1)] for side in sides))
