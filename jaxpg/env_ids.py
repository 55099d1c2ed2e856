"""Environment ids, as people type them. This module does not import JAX."""

import difflib
import re
from collections.abc import Iterable

# Each suite's name in ids, which is also that of its extra; and the package that it is.
SUITES = {
    "brax": "brax",
    "craftax": "craftax",
    "jumanji": "jumanji",
    "navix": "navix",
    "pgx": "pgx",
    "playground": "mujoco_playground",
    "xminigrid": "xminigrid",
}


def _plain(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())


def split(name: str) -> tuple[str, str]:
    """The suite, and the id within it. One that names no suite is gymnax's."""
    prefix, slash, rest = name.strip().partition("/")
    for suite, package in (SUITES | {"gymnax": "gymnax"}).items():
        if slash and _plain(prefix) in (suite, _plain(package)):
            return suite, rest
    if slash and (nearest := difflib.get_close_matches(_plain(prefix), SUITES, 1, cutoff=0.7)):
        raise ValueError(f"unknown suite {prefix!r}; did you mean '{nearest[0]}/{rest}'?")
    return "gymnax", name


def find(suite: str, typed: str, ids: Iterable[str]) -> str | None:
    """The id that `typed` spells. Outside gymnax, it may lack its version and the suite's name."""
    for env_id in ids:
        spellings = {env_id}
        if suite != "gymnax":
            spellings |= {re.sub(r"-v\d+$", "", env_id)}
            spellings |= {re.sub(f"(?i)^{suite}-", "", x) for x in spellings}
        if _plain(typed) in map(_plain, spellings):
            return env_id
    return None


def same(typed: str, full_id: str) -> bool:
    (suite, name), (known_suite, known) = split(typed), split(full_id)
    return suite == known_suite and find(suite, name, [known]) is not None
