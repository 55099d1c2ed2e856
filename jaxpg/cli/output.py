"""Where things go: results to standard output or under runs/, and the rest to standard error."""

import itertools
import json
import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cyclopts import CycloptsError

RUNS = Path("runs")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    """An error's message. One that jaxpg does not raise on purpose is also named."""
    if isinstance(error, CycloptsError):
        error.verbose = False
    text = " ".join(str(error).split())
    expected = CycloptsError | ValueError | TypeError | OSError | ImportError | FloatingPointError
    return text if text and isinstance(error, expected) else f"{type(error).__name__}: {text}"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: Mapping[str, Any]) -> None:
    """One strict JSON object: arrays become lists, paths text, and NaN or infinity null."""
    print(json.dumps(_plain(result), allow_nan=False, default=str), flush=True)


def new_directory(name: str) -> Path:
    """Make a numbered directory under runs/, which no other process can have been given."""
    stem = re.sub(r"[^\w-]+", "-", name).strip("-")
    numbers = itertools.count(1)
    RUNS.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (path := RUNS / f"{stem}-{next(numbers)}").mkdir()
            return path


def unused_name(path: Path) -> Path:
    """`path`, with a number if it is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(x for x in itertools.chain([path], numbered) if not x.exists())


def quantity(number: float) -> str:
    """A large number in three figures, such as 12.3M."""
    for unit in ("", "k", "M", "G"):
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}T"
