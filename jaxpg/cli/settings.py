"""Turns the declared options into flags, and the flags that were given into a preset."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jaxpg import checks, presets
from jaxpg.cli import earlier_runs, own_code
from jaxpg.cli.arguments import EnvParams, Randomize
from jaxpg.options import ALGORITHMS, shared_out
from jaxpg.presets import Preset
from jaxpg.runs.record import Record

DEFAULT_ENV = "CartPole-v1"
_DECLARED = {
    name: declaration
    for options in ALGORITHMS.values()
    for name, declaration in options.declarations().items()
}
_GROUPS: dict[tuple[str, ...], Group] = {}


def _defaults(name: str) -> dict[str, Any]:
    """An option's default in each algorithm that has it."""
    owners = {algo: kind for algo, kind in ALGORITHMS.items() if name in kind.declarations()}
    return {algo: getattr(kind, name) for algo, kind in owners.items()}


def _may_be_none(name: str) -> bool:
    return None in _defaults(name).values()


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def _flag(name: str) -> tuple[str, Any, Any]:
    """A dataclass field that holds the option as it was typed, or None if it was not."""
    defaults = _defaults(name)
    shown = [_shown(value) for value in defaults.values()]
    default = shown[0] if len(set(shown)) == 1 else " / ".join(shown)
    title = f"Options of {' / '.join(defaults)}"
    group = _GROUPS.setdefault(tuple(defaults), Group(title, sort_key=len(_GROUPS)))
    common = Parameter(help=f"{_DECLARED[name].help} Default: {default}.", group=group)
    example = next(iter(defaults.values()))
    kind: Any = Annotated[str | None, common, Parameter(metavar="VALUE")]
    if isinstance(example, bool):
        kind = Annotated[bool | None, common, Parameter(negative=f"--no-{name.replace('_', '-')}")]
    elif isinstance(example, tuple):
        kind = Annotated[list[str] | None, common, Parameter(consume_multiple=True, metavar="N")]
    return name, kind, field(default=None)


def _own(what: str) -> Parameter:
    return Parameter(help=f"module:function, which returns your own {what}: a Flax module.")


_Flags: Any = make_dataclass("Flags", map(_flag, _DECLARED), kw_only=True)


@Parameter(name="*")
@dataclass(kw_only=True)
class Settings(_Flags):
    """What to train. A command takes all of these flags by taking one parameter of this type."""

    algo: Annotated[str | None, Parameter(help="reinforce (the default), a2c or ppo.")] = None
    preset: Annotated[
        str | None,
        Parameter(
            help="A recipe such as textbook, or none for plain defaults. "
            "Default: the settings tuned for ENV. Options that you give override it."
        ),
    ] = None
    policy: Annotated[str | None, _own("policy")] = None
    critic: Annotated[str | None, _own("critic")] = None
    env_params: EnvParams = None
    randomize: Randomize = None


def parse_option(name: str, typed: Any) -> Any:
    """The checked value of a declared option, from its text."""
    if isinstance(typed, list):
        typed = " ".join(typed).strip("()[]").lower().replace(",", " ").replace("x", " ").split()
    elif str(typed).lower() == "none" and _may_be_none(name):
        return None
    return _DECLARED[name].check(name, typed)


def parse_value(text: str) -> Any:
    """The number, truth value or list that `text` spells, or else the text itself."""
    for parse in (json.loads, float):
        try:
            return parse(text.lower())
        except ValueError:
            pass
    return text


def assignments(flag: str, items: Iterable[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    for name, equals, value in pairs:
        if not (name.strip() and value.strip()):
            raise ValueError(f"{flag} takes NAME=VALUE, not {name + equals + value!r}")
    named = {checks.plain(name): value.strip() for name, _, value in pairs}
    if len(named) < len(pairs):
        raise ValueError(f"{flag} names the same thing twice")
    return named


def _parse_range(name: str, text: str) -> tuple[float, ...]:
    bounds = re.split(r"\s*(?:[,:;]|\.\.|to|(?<=\d)-)\s*|\s+", text.strip("()[] ").lower())
    if len(bounds) != 2:
        raise ValueError(f"--randomize takes NAME=LOW,HIGH, not {name}={text}")
    return tuple(checks.real(f"--randomize {name}", bound) for bound in bounds)


def physics(env_params: list[str] | None, randomize: list[str] | None) -> dict[str, Any]:
    """The keywords that `--env-params` and `--randomize` stand for."""
    fixed = assignments("--env-params", env_params or [])
    keywords: dict[str, Any] = {}
    if fixed:
        keywords["env_params"] = {name: parse_value(text) for name, text in fixed.items()}
    if randomize:
        is_off = list(map(checks.plain, randomize)) == ["none"]
        ranges = assignments("--randomize", [] if is_off else randomize)
        if both := ranges.keys() & fixed.keys():
            raise ValueError(f"{min(both)} is given twice: fix it, or randomize it")
        keywords["randomize"] = {name: _parse_range(name, text) for name, text in ranges.items()}
    return keywords


def parse_grid(items: list[str], settings: Settings | None) -> dict[str, list[Any]]:
    """The values that `--grid` lists for each name."""
    grid: dict[str, list[Any]] = {}
    for name, text in assignments("--grid", items).items():
        if getattr(settings, name, None) is not None:
            raise ValueError(f"{name} is given twice: put it in --grid, or give it one value")
        words = text.strip("[]").replace(",", " ").split()
        if name in ("preset", *own_code.NETWORKS):
            raise ValueError(f"a grid cannot hold {name}: run one sweep for each, and plot them")
        if name == "algo":
            grid[name] = list(dict.fromkeys(checks.choice(name, x, ALGORITHMS) for x in words))
        elif name == "hidden":
            grid[name] = [parse_option(name, [word]) for word in words]
        else:
            grid[name] = [
                None if word.lower() == "none" and _may_be_none(name) else parse_value(word)
                for word in words
            ]
    return grid


def _base(env: str | None, algo: str | None, name: str | None) -> Preset:
    if name is None:
        return presets.preset(env or DEFAULT_ENV, algo)
    table = presets.table()
    name = checks.choice("preset", name, ["none", *table["recipes"], *table["environments"]])
    if name == "none":
        tuned = presets.preset(env or DEFAULT_ENV, algo)
        return Preset(tuned.env, tuned.algo, solved=tuned.solved)
    recipe = presets.preset(name, algo)
    target = presets.preset(env or recipe.env)
    return replace(recipe, env=target.env, solved=target.solved)


def choose_each(
    env: str | None,
    settings: Settings | None,
    algos: Sequence[str | None],
    repeated: Record | None = None,
    source: Record | None = None,
) -> list[Preset]:
    """A preset for each algorithm. Later layers win.

    They are the tuned settings, the run that is repeated or else started from, and
    those of the flags that the algorithm has.
    """
    settings, earlier = settings or Settings(), repeated or source
    networks = {x: name for x in own_code.NETWORKS if (name := getattr(settings, x)) is not None}
    named = [*networks, *(["env"] if env else [])]
    if repeated and settings.preset is not None:
        raise ValueError("--preset and a run.json both give every option: choose one")
    if earlier:
        env, algos = env or earlier.env, [algo or earlier.algo for algo in algos]
    bases = [_base(env, algo, settings.preset) for algo in algos]
    typed = {name: value for name in _DECLARED if (value := getattr(settings, name)) is not None}
    common = networks | physics(settings.env_params, settings.randomize)

    def layered(base: Preset, typed: dict[str, Any]) -> Preset:
        if repeated:
            base = earlier_runs.repeating(base, repeated, named)
        elif source:
            base = earlier_runs.starting_from(base, source, named, settings.preset is None)
        options = base.keywords(**{n: parse_option(n, x) for n, x in typed.items()} | common)
        if source:
            source.check_weights_suit(options)
        return replace(base, options=options)

    return list(map(layered, bases, shared_out([base.algo for base in bases], typed)))


def choose(
    env: str | None,
    settings: Settings | None,
    repeated: Record | None = None,
    source: Record | None = None,
) -> Preset:
    return choose_each(env, settings, [settings.algo if settings else None], repeated, source)[0]


def options_of(preset: Preset) -> Any:
    """Every option of the preset, defaults included, without starting JAX."""
    return ALGORITHMS[preset.algo].from_keywords(preset.env, **preset.options)
