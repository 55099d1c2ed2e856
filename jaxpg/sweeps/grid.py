"""What a sweep is asked to train: checked settings, and which of them can share a program."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxpg import checks, presets
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.envs import parameters
from jaxpg.envs.resolve import as_task
from jaxpg.envs.task import Task
from jaxpg.options import ALGORITHMS, check_keywords
from jaxpg.presets import Preset

Setting = dict[str, Any]

ENV_PREFIX = "env_params."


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


def seed_list(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        return list(range(checks.count("seeds", seeds)))
    numbers = [checks.real("seeds", seed) for seed in _listed("seeds", seeds)]
    if wrong := [x for x in numbers if not (x.is_integer() and 0 <= x < 2**32)]:
        raise ValueError(f"seeds must be whole numbers from 0 to 2**32 - 1, not {wrong[0]:g}")
    return _distinct(map(int, numbers))


def _preset(env: Any, algo: str | None) -> Preset:
    algo = algo and checks.choice("algo", algo, ALGORITHMS)
    if isinstance(env, Preset):
        if algo not in (None, env.algo):
            raise ValueError(f"algo={algo!r} does not fit the preset, which is for {env.algo}")
        return env
    solved = presets.preset(env).solved if isinstance(env, str) else None
    return Preset(env, algo or "reinforce", solved=solved)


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
    preset: Preset  # what all members share
    axes: dict[str, list[Any]]

    @classmethod
    def of(
        cls, env: Any, algo: str | None, grid: Any, options: Mapping[str, Any], **limits: Any
    ) -> "Grid":
        """Check every value while it is still a number: a tracer's cannot be."""
        preset = _preset(env, algo)
        check_keywords(preset.algo, options)
        for name, value in limits.items():
            if value is not None:
                check: Any = checks.real if name == "solved" else checks.count
                preset = replace(preset, **{name: check(name, value)})
        bare = cls(replace(preset, options=preset.keywords(**options)), {})
        axes: dict[str, list[Any]] = {}
        for spelling, values in _flattened({} if grid is None else grid):
            name = bare._canonical(spelling)
            if name in axes or name in options:
                raise ValueError(f"{name} is given twice: sweep over it once, or fix it")
            axes[name] = _distinct(bare._checked(name, value) for value in _listed(name, values))
        if options.get("mesh") is not None or "mesh" in axes:
            raise ValueError("a sweep shares its members among devices itself: pass devices=")
        return cls(bare.preset, axes)

    @cached_property
    def _task(self) -> Task:
        options = self.preset.options
        return as_task(options.get("env", self.preset.env), options.get("env_params"))

    def _canonical(self, name: str) -> str:
        if name.startswith(ENV_PREFIX):
            field = parameters.field_name(self._task.params, name.removeprefix(ENV_PREFIX))
            if field in parameters.named_in(
                self._task.params, self.preset.options.get("randomize")
            ):
                raise ValueError(f"{field} is given twice: sweep over it, or randomize it")
            return ENV_PREFIX + field
        if name in ("env", "env_params", "algo"):
            raise ValueError(
                f"a grid cannot hold {name}: sweep over fields such as {ENV_PREFIX}NAME, "
                "or run one sweep for each"
            )
        if hasattr(self._task.params, name):
            raise ValueError(f"{name} belongs to the environment: write {ENV_PREFIX}{name}")
        check_keywords(self.preset.algo, [name])
        return name

    def _checked(self, name: str, value: Any) -> Any:
        if callable(value):
            raise TypeError(f"the grid's values of {name} must be plain data, not functions")
        if not name.startswith(ENV_PREFIX):
            return getattr(ALGORITHMS[self.preset.algo](None, **{name: value}), name)
        if self._is_traceable(name):
            return checks.real(name, value)
        if isinstance(value, list | tuple):
            return value
        field = name.removeprefix(ENV_PREFIX)
        changed = parameters.changed(self._task.params, {field: value})
        return getattr(as_task(self._task.env, changed).params, field)

    def _is_traceable(self, name: str) -> bool:
        if not name.startswith(ENV_PREFIX):
            declared = ALGORITHMS[self.preset.algo].declarations()
            return name in declared and declared[name].traceable
        params, name = self._task.params, name.removeprefix(ENV_PREFIX)
        field = next(field for field in dataclasses.fields(params) if field.name == name)
        is_static = name == self._task.limit_field or not field.metadata.get("pytree_node", True)
        is_real = field.type in (float, "float") or isinstance(getattr(params, name), float)
        return is_real and not is_static

    @cached_property
    def settings(self) -> list[Setting]:
        """Every combination, with the last axis changing fastest."""
        combinations = itertools.product(*self.axes.values())
        return [dict(zip(self.axes, values, strict=True)) for values in combinations]

    def programs(self) -> list[tuple[list[int], list[str]]]:
        """Per program: the indices of its settings, and the names that it must trace."""
        traceable = set(filter(self._is_traceable, self.axes))
        shared: dict[tuple[int | None, ...], list[int]] = {}
        for index, setting in enumerate(self.settings):
            # None switches an option off, which changes the code.
            code = (None if n in traceable and v is not None else id(v) for n, v in setting.items())
            shared.setdefault(tuple(code), []).append(index)

        def varying(indices: list[int]) -> list[str]:
            return [n for n in self.axes if len({id(self.settings[i][n]) for i in indices}) > 1]

        return [(indices, varying(indices)) for indices in shared.values()]

    def build(self, setting: Setting) -> Algorithm:
        options = {n: v for n, v in setting.items() if not n.startswith(ENV_PREFIX)}
        changes = {n.removeprefix(ENV_PREFIX): v for n, v in setting.items() if n not in options}
        if changes:
            is_object = not isinstance(self.preset.options.get("env_params", {}), Mapping | None)
            options["env_params"] = replace(self._task.params, **changes) if is_object else changes
        return self.preset.build(**options)
