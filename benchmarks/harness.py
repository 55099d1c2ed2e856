"""What every benchmark shares: other processes, and one report."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from jaxpg.bench.report import as_table, in_one_line, machine
from jaxpg.runs.files import check_writable

ROOT = Path(__file__).parent.parent


def in_process(*arguments: Any, python: str = sys.executable, **keywords: Any) -> Any:
    """Run `python -m *arguments`, and parse the JSON that it prints."""
    command = [python, "-m", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT, **keywords)
    return json.loads(output.stdout)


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
        self._console.print(in_one_line(self._data["machine"]))
        return self._arguments

    def table(self, title: str, rows: list[dict[str, Any]]) -> None:
        self._console.print(f"\n{title}", as_table(rows))
        self._data[title] = rows
        if self._arguments.json:
            self._arguments.json.parent.mkdir(parents=True, exist_ok=True)
            self._arguments.json.write_text(json.dumps(self._data, indent=1, default=float))
