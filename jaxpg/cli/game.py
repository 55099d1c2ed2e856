"""`jaxpg game`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpg import checks
from jaxpg.cli import output, payoffs
from jaxpg.cli.arguments import Json, OptionalCount, OptionalReal

_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_ALL_SHOWN = 30  # with more actions, those that are never played are only counted


def _print_strategy(title: str, labels: Sequence[str], probs: Any) -> None:
    from rich.cells import cell_len

    lines = [
        (re.sub(r"[\s\x00-\x1f]+", " ", label), f"{p:8.2%}")
        for label, p in zip(labels, probs, strict=True)
    ]
    shown = [
        line for line in lines if len(lines) <= _ALL_SHOWN or line[1].strip() != "0.00%"
    ] or lines
    width = max(cell_len(label) for label, _ in shown)
    print(title)
    for label, share in shown:
        print(f"  {label}{' ' * (width - cell_len(label))} {share}")
    if len(shown) < len(lines):
        print(f"  and {len(lines) - len(shown)} more, at 0.00% each")


def game(
    payoff: Path,
    /,
    *,
    tolerance: OptionalReal = None,
    updates: OptionalCount = None,
    labels: str | None = None,
    decimal: str | None = None,
    json: Json = False,
) -> None:
    """Solve a two-player zero-sum game by self-play.

    Args:
        payoff: A CSV file of what the row player wins from the other. Labels are optional.
        tolerance: The NashConv to reach. Default: 0.001, but between 3e-6 and 1e-4 of the
            payoffs' range.
        updates: When to give up. Default: 2 million, or fewer for a large game.
        labels: Which have labels, where the file leaves it in doubt: both, rows, columns or none.
        decimal: The decimal mark, likewise: point or comma.
    """
    if tolerance is not None:
        checks.non_negative("--tolerance", tolerance)
    labels = labels and checks.choice("--labels", labels, payoffs.LABELS)
    mark = decimal and _MARKS[checks.choice("--decimal", decimal, _MARKS)]
    table = payoffs.read(payoff.expanduser(), labels, mark)

    from jaxpg import games

    solution = games.solve(table.payoff, tolerance, updates)
    if not solution.converged:
        output.note(
            f"warning: the tolerance of {solution.tolerance:.3g} was not met: NashConv is "
            f"{solution.nash_conv:.3g} after {solution.updates} updates. Give more --updates, or "
            "a larger --tolerance"
        )
    if json:
        named = {"row_labels": table.row_labels, "column_labels": table.column_labels}
        output.print_json(solution._asdict() | named | {"converged": solution.converged})
        return
    rows, columns = table.payoff.shape
    _print_strategy(
        f"The row player, who maximises ({rows} actions)", table.row_labels, solution.row
    )
    _print_strategy(f"The column player ({columns} actions)", table.column_labels, solution.column)
    digits = -math.floor(math.log10(max(solution.nash_conv, solution.tolerance) or 1e-15))
    print(f"Value     {round(solution.value, digits) + 0.0:.15g}")
    verdict = "within" if solution.converged else "NOT within"
    print(
        f"NashConv  {solution.nash_conv:.2g}, {verdict} the tolerance of {solution.tolerance:.2g}"
    )
