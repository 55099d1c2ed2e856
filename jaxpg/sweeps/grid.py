"""What a sweep is asked to train: checked settings, and which of them can share a program."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxpg import checks, presets
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.envs import parameters
from jaxpg.envs.resolve import as_task
from jaxpg.envs.task import Task
from jaxpg.options import ALGORITHMS, keywords_of, shared_out
from jaxpg.presets import Preset

Setting = dict[str, Any]

ENV_PREFIX = "env_params."
_MOST_SEEDS, _MOST_MEMBERS, _MOST_PROGRAMS = 10_000, 100_000, 1_000


def _refuse_above(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"this sweep has {count:,} {what}, and the limit is {limit:,}: split it")


def _listed(name: str, values: Any) -> list[Any]:
    """`values` as a list. A lone value counts as a list of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    # An optax transformation is a tuple too.
    is_lone = isinstance(values, str | Mapping) or hasattr(values, "_fields")
    listed = list(values) if isinstance(values, Iterable) and not is_lone else [values]
    if not listed:
        raise ValueError(f"{name} has no values to sweep over: give it at least one")
    return listed


def _distinct(values: Iterable[Any]) -> list[Any]:
    def identity(value: Any) -> Any:
        return repr(value) if isinstance(value, int | float | str | tuple | list) else id(value)

    return list({identity(value): value for value in values}.values())


def _seed_list(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        seeds = range(checks.count("seeds", seeds))
    seeds = seeds if isinstance(seeds, range) and seeds else _listed("seeds", seeds)
    _refuse_above(_MOST_SEEDS, len(seeds), "seeds")
    numbers = [checks.real("seeds", seed) for seed in seeds]
    if wrong := [x for x in numbers if not (x.is_integer() and 0 <= x < 2**32)]:
        raise ValueError(f"seeds must be whole numbers from 0 to 2**32 - 1, not {wrong[0]:g}")
    return _distinct(map(int, numbers))


def _presets(env: Any, algos: list[str]) -> list[Preset]:
    """One for each algorithm. If none is named, the presets say which, or else it is REINFORCE."""
    algos = _distinct(checks.choice("algo", algo, ALGORITHMS) for algo in algos)
    given = env if isinstance(env, list) else [env]
    if not (given and all(isinstance(x, Preset) for x in given)):
        solved = presets.preset(env).solved if isinstance(env, str) else None
        return [Preset(env, algo, solved=solved) for algo in algos or ["reinforce"]]
    by_algo = {preset.algo: preset for preset in given}
    if len(by_algo) < len(given) or len({str(preset.env) for preset in given}) > 1:
        raise ValueError("a list of presets must be for one environment, and different algorithms")
    if others := [algo for algo in algos if algo not in by_algo]:
        raise ValueError(
            f"algo={others[0]!r} does not fit the preset, which is for {' and '.join(by_algo)}: "
            "pass a list of presets, one for each algorithm"
        )
    return [by_algo[algo] for algo in algos or by_algo]


def _flattened(grid: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict like {{'gamma': [0.9, 0.99]}}, not {grid!r:.60}")
    for name, values in grid.items():
        if name == "env_params" and isinstance(values, Mapping):
            yield from ((ENV_PREFIX + field, each) for field, each in values.items())
        else:
            yield name, values


@dataclass(frozen=True, eq=False)
class Grid:
    presets: dict[str, Preset]  # what each algorithm's members share
    axes: dict[str, list[Any]]
    seeds: list[int]

    @classmethod
    def of(
        cls,
        env: Any,
        algo: str | None,
        grid: Any,
        seeds: Any,
        options: Mapping[str, Any],
        **limits: Any,
    ) -> "Grid":
        """Check every value while it is still a number: a tracer's cannot be."""
        entries = list(_flattened({} if grid is None else grid))
        swept = [x for name, values in entries if name == "algo" for x in _listed(name, values)]
        if swept and algo:
            raise ValueError("algo is given twice: sweep over it, or fix it")
        chosen = _presets(env, [algo] if algo else swept)
        check: Any = {"solved": checks.real, "updates": checks.count, "episodes": checks.count}
        limits = {name: check[name](name, x) for name, x in limits.items() if x is not None}
        shares = shared_out([preset.algo for preset in chosen], options)
        by_algo = {
            preset.algo: replace(preset, options=preset.keywords(**share), **limits)
            for preset, share in zip(chosen, shares, strict=True)
        }
        bare = cls(by_algo, {}, _seed_list(seeds))
        axes: dict[str, list[Any]] = {"algo": list(by_algo)} if swept or chosen[1:] else {}
        entries = [(name, _listed(name, values)) for name, values in entries if name != "algo"]
        settings = len(by_algo) * math.prod(len(values) for _, values in entries)
        _refuse_above(_MOST_MEMBERS, settings * len(bare.seeds), "members")
        for spelling, values in entries:
            name = bare._canonical(spelling)
            if name in axes or name in options:
                raise ValueError(f"{name} is given twice: sweep over it once, or fix it")
            axes[name] = _distinct(bare._checked(name, value) for value in values)
        if options.get("mesh") is not None or "mesh" in axes:
            raise ValueError("a sweep shares its members among devices itself: pass devices=")
        return replace(bare, axes=axes)

    def preset(self, setting: Setting) -> Preset:
        return self.presets[setting.get("algo") or next(iter(self.presets))]

    @cached_property
    def _task(self) -> Task:
        preset = self.preset({})
        return as_task(preset.options.get("env", preset.env), preset.options.get("env_params"))

    def _canonical(self, name: str) -> str:
        if name.startswith(ENV_PREFIX):
            field = parameters.field_name(self._task.params, name.removeprefix(ENV_PREFIX))
            drawn = self.preset({}).options.get("randomize")
            if field in parameters.named_in(self._task.params, drawn):
                raise ValueError(f"{field} is given twice: sweep over it, or randomize it")
            return ENV_PREFIX + field
        if name in ("env", "env_params"):
            raise ValueError(
                f"a grid cannot hold {name}: sweep over fields such as {ENV_PREFIX}NAME, "
                "or run one sweep for each"
            )
        if hasattr(self._task.params, name):
            raise ValueError(f"{name} belongs to the environment: write {ENV_PREFIX}{name}")
        shared_out(list(self.presets), {name: None})
        return name

    def _owners(self, name: str) -> list[str]:
        """The algorithms to which a name in the grid applies."""
        is_common = name == "algo" or name.startswith(ENV_PREFIX)
        return [algo for algo in self.presets if is_common or name in keywords_of(algo)]

    def _checked(self, name: str, value: Any) -> Any:
        if callable(value):
            raise TypeError(f"the grid's values of {name} must be plain data, not functions")
        if not name.startswith(ENV_PREFIX):
            return getattr(ALGORITHMS[self._owners(name)[0]](None, **{name: value}), name)
        if self._is_traceable(name):
            return checks.real(name, value)
        if isinstance(value, list | tuple):
            return value
        field = name.removeprefix(ENV_PREFIX)
        changed = parameters.changed(self._task.params, {field: value})
        return getattr(as_task(self._task.env, changed).params, field)

    def _is_traceable(self, name: str) -> bool:
        if not name.startswith(ENV_PREFIX):
            declared = ALGORITHMS[self._owners(name)[0]].declarations()
            return name in declared and declared[name].traceable
        params, name = self._task.params, name.removeprefix(ENV_PREFIX)
        field = next(field for field in dataclasses.fields(params) if field.name == name)
        is_static = name == self._task.limit_field or not field.metadata.get("pytree_node", True)
        is_real = field.type in (float, "float") or isinstance(getattr(params, name), float)
        return is_real and not is_static

    @cached_property
    def settings(self) -> list[Setting]:
        """Every combination of the axes that each algorithm has. The last changes fastest."""
        found: list[Setting] = []
        for algo in self.presets:
            axes = {name: x for name, x in self.axes.items() if algo in self._owners(name)}
            axes |= {"algo": [algo]} if "algo" in axes else {}
            found += (dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values()))
        return found

    def member(self, number: int) -> tuple[Setting, int]:
        """Its setting and seed. Members are numbered by setting, and within each by seed."""
        index, place = divmod(number, len(self.seeds))
        return self.settings[index], self.seeds[place]

    def __len__(self) -> int:
        return len(self.settings) * len(self.seeds)

    def programs(self) -> list[tuple[list[int], list[str]]]:
        """Per program: the indices of its settings, and the names that it must trace."""
        traceable = set(filter(self._is_traceable, self.axes))
        shared: dict[tuple[int | None, ...], list[int]] = {}
        for index, setting in enumerate(self.settings):
            # None switches an option off, which changes the code.
            code = (None if n in traceable and v is not None else id(v) for n, v in setting.items())
            shared.setdefault(tuple(code), []).append(index)

        def varying(indices: list[int]) -> list[str]:
            names = self.settings[indices[0]]
            return [n for n in names if len({id(self.settings[i][n]) for i in indices}) > 1]

        _refuse_above(_MOST_PROGRAMS, len(shared), "programs to compile")
        return [(indices, varying(indices)) for indices in shared.values()]

    def build(self, setting: Setting) -> Algorithm:
        options = {n: v for n, v in setting.items() if not n.startswith(ENV_PREFIX)}
        changes = {n.removeprefix(ENV_PREFIX): v for n, v in setting.items() if n not in options}
        preset = self.preset(setting)
        options.pop("algo", None)
        if changes:
            is_object = not isinstance(preset.options.get("env_params", {}), Mapping | None)
            options["env_params"] = replace(self._task.params, **changes) if is_object else changes
        return preset.build(**options)
