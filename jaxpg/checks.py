"""Checks that turn a setting into its clean form, or raise an error that names it.

This module does not import JAX, so that the command line can refuse bad input at once.
"""

import difflib
import math
from collections.abc import Callable, Iterable
from typing import Any


def _is_traced(value: Any) -> bool:
    return any(cls.__name__ == "Tracer" for cls in type(value).__mro__)


def number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be a single number, not {value!r:.60}")


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that is known before tracing."""
    if _is_traced(value):
        raise TypeError(
            f"{name} sets array sizes, so it cannot be traced: pass a Python integer, "
            "and loop over sizes in Python"
        )
    parsed = number(name, value)
    if not parsed.is_integer() or parsed < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
    return int(parsed)


def counts(name: str, value: Any) -> tuple[int, ...]:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return tuple(count(name, item) for item in (value if is_sequence else [value]))


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A finite number in [low, high]. A tracer has no value to check, and passes."""
    if _is_traced(value) and value.ndim == 0:
        return value
    parsed = number(name, value)
    if not (math.isfinite(parsed) and low <= parsed <= high):
        bounds = f" and at least {low:g}" if high == math.inf else f" and in [{low:g}, {high:g}]"
        raise ValueError(f"{name} must be finite{bounds if low > -math.inf else ''}, not {value}")
    return parsed


def fraction(name: str, value: Any) -> Any:
    return real(name, value, 0, 1)


def non_negative(name: str, value: Any) -> Any:
    return real(name, value, 0)


def positive(name: str, value: Any) -> Any:
    parsed = real(name, value)
    if not _is_traced(parsed) and parsed <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return parsed


def number_or_schedule(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if not callable(value):
        return check(name, value)
    check(f"the first value of {name}", value(0))
    return value


def flag(name: str, value: Any) -> bool:
    if _is_traced(value) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def plain(text: Any) -> str:
    """A name, whatever its letter case, and with - or _."""
    return str(text).strip().lower().replace("-", "_")


def choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """The one of `choices` that `value` spells."""
    known = {plain(option): option for option in choices}
    if value in known.values():
        return value
    if plain(value) in known:
        return known[plain(value)]
    extended = [key for key in known if key.startswith(plain(value))]
    nearest = extended or difflib.get_close_matches(plain(value), known, n=1, cutoff=0.5)
    if nearest and len(known) > 5:
        raise ValueError(f"unknown {name} {value!r}; did you mean {known[nearest[0]]!r}?")
    raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(known.values())}")
