"""`--config`: a file whose values stand in for the flags that were not typed.

They are handed to Cyclopts as text, so that a file's values get just the checks that flags get.
"""

import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Argument, ArgumentCollection, Parameter, Token

from jaxpg import checks
from jaxpg.runs import files
from jaxpg.runs.record import Record

_MOST_MEGABYTES = 10
# The flags that take NAME=VALUE, and what makes each NAME a name in a grid.
_TABLES = {"env_params": "env_params.", "randomize": "env_params.", "grid": ""}
_ONLY_FOR = {
    "train": "seed target_return tensorboard eval_every keep_best start_from",
    "sweep": "grid seeds first_seed solved keep",
}

ConfigPath = Annotated[
    Path | None,
    Parameter(
        help="A TOML file of these flags by their Python names, or a run's run.json, which "
        "repeats the run. Flags override it."
    ),
]


def saved_run(path: Path | None) -> Record | None:
    """The record at `path`, if that is a run's directory or a JSON file."""
    if path is None:
        return None
    if (path := path.expanduser()).is_dir():
        path /= "run.json"
    if path.suffix.lower() != ".json":
        return None
    content = files.read_at_most(path, _MOST_MEGABYTES)
    with files.reading(path):
        return Record.from_json(content)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _listing(values: Any) -> str:
    """A grid's values, as `--grid` takes them."""
    each = values if isinstance(values, list) else [values]
    return ",".join(
        "x".join(map(_text, x)) or "x" if isinstance(x, list) else _text(x) for x in each
    )


def _words(name: str, value: Any) -> list[str]:
    if name not in _TABLES or not isinstance(value, dict):
        is_words = isinstance(value, list) and (name in _TABLES or name == "keep")
        return list(map(_text, value)) if is_words else [_text(value)]
    spell = _listing if name == "grid" else _text
    return [f"{key}={spell(item)}" for key, item in _entries(value)]


def _named(flag: str, word: str) -> str:
    """The setting that one word of a flag is about."""
    is_entry = flag in _TABLES and "=" in word
    return _TABLES[flag] + checks.plain(word.partition("=")[0]) if is_entry else flag


def _values(path: Path, flags: Mapping[str, Argument]) -> dict[str, Any]:
    if record := saved_run(path):  # whose options are a preset: see `settings.choose`
        plan = asdict(record.plan) | {"devices": None}
        return {name: x for name, x in plan.items() if name in flags and x is not None}
    content, values = files.read_at_most(path, _MOST_MEGABYTES), {}
    with files.reading(path):
        for key, value in tomllib.loads(content.decode("utf-8-sig")).items():
            for command, names in _ONLY_FOR.items():
                if checks.plain(key) in set(names.split()) - flags.keys():
                    raise ValueError(f"{key} is only for jaxpg {command}")
            if isinstance(value, dict) and checks.plain(key) not in _TABLES:
                raise ValueError(f"{key} is a table: the only ones are {', '.join(_TABLES)}")
            if (name := checks.choice("key", key, flags)) in values:
                raise ValueError(f"{name} is given twice")
            if value == "":
                raise ValueError(f"{key} is empty")
            values[name] = value
    return values


def fill_in(_app: Any, _commands: Any, arguments: ArgumentCollection) -> None:
    """Cyclopts calls this once it has read the command line."""
    flags = {x.field_info.name: x for x in arguments if not x.children}
    if not ((config := flags.pop("config", None)) and config.tokens):
        return
    path = Path(config.tokens[0].value).expanduser()
    typed = {_named(name, token.value) for name, flag in flags.items() for token in flag.tokens}
    for name, value in _values(path, flags).items():
        for word in _words(name, value):
            if not {name, _named(name, word)} & typed:
                flags[name].append(Token(keyword=name, value=word, source=str(path)))
