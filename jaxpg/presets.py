"""Tuned settings by environment and algorithm. The settings themselves are in presets.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING, Any

from jaxpg import checks, env_ids
from jaxpg.options import (
    ALGORITHMS,
    GAUSSIAN_OPTIONS,
    MLP_OPTIONS,
    OPTIMIZER_OPTIONS,
    TRUNK_OPTIONS,
    Inherited,
)

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm


@dataclass(frozen=True)
class Preset:
    env: str
    algo: str
    options: Mapping[str, Any] = field(default_factory=dict)
    updates: int = 100  # how long to train
    episodes: int = 100  # how many fresh episodes to evaluate on
    solved: float | None = None  # the mean return at which the task counts as solved

    def keywords(self, **overrides: Any) -> dict[str, Any]:
        """The preset's options under `overrides`, less those that the overrides make moot."""
        options = dict(self.options)
        moot: list[str] = []
        if overrides.get("optimizer") is not None:
            moot += OPTIMIZER_OPTIONS
        if overrides.get("policy") is not None:
            moot += GAUSSIAN_OPTIONS
            if self.algo == "reinforce" or overrides.get("critic") is not None:
                moot += MLP_OPTIONS
        has_critic = overrides.get("baseline", "value") == "value"
        if not has_critic or overrides.get("shared_trunk"):
            moot += ["critic_learning_rate"]
        is_own = any(overrides.get(name) is not None for name in ("policy", "critic"))
        if is_own or not (has_critic and overrides.get("shared_trunk", True)):
            moot += TRUNK_OPTIONS
        if isinstance(changes := overrides.get("env_params"), Mapping):
            overrides["env_params"] = {**options.get("env_params", {}), **changes}
            if isinstance(drawn := options.get("randomize"), Mapping):
                fixed = set(map(checks.plain, changes))  # and so no longer drawn
                options["randomize"] = {
                    n: x for n, x in drawn.items() if checks.plain(n) not in fixed
                }
        kept = {n: x for n, x in options.items() if n not in moot or isinstance(x, Inherited)}
        return kept | overrides

    def build(self, **overrides: Any) -> "Algorithm":
        """The algorithm with these settings. Keywords override them, `env` included."""
        from jaxpg.algorithms.registry import BY_NAME  # it starts JAX, which options do not need

        return BY_NAME[self.algo](**{"env": self.env} | self.keywords(**overrides))


def table() -> dict[str, Any]:
    return tomllib.loads(resources.files("jaxpg").joinpath("presets.toml").read_text("utf-8"))


def _entry(name: str) -> tuple[str, dict[str, Any]]:
    """An environment's own id and its settings, which may be none."""
    entries = table()["environments"].items()
    return next((entry for entry in entries if env_ids.same(name, entry[0])), (name, {}))


def tuned_algorithms(env: str) -> list[str]:
    return [algo for algo in _entry(env)[1] if algo in ALGORITHMS]


def preset(name: str, algo: str | None = None) -> Preset:
    """A named recipe, such as "textbook", or the settings for an environment and algorithm.

    Args:
        name: The recipe, or an environment's id. One that has not been tuned gets the defaults.
        algo: "reinforce" (the default), "a2c" or "ppo".

    Example:
        >>> jaxpg.preset("Acrobot-v1", "ppo").build(num_envs=32).options.num_envs
        32
    """
    data, wanted = table(), name.strip().lower()
    algo = algo and checks.choice("algo", algo, ALGORITHMS)
    if recipe := data["recipes"].get(wanted):
        if algo not in (None, recipe["algo"]):
            raise ValueError(f"the {wanted} preset is for {recipe['algo']}, not {algo}")
        return Preset(**recipe)
    algo, (env, entry) = algo or "reinforce", _entry(name)
    return Preset(env, algo, solved=entry.get("solved"), **entry.get(algo, {}))
