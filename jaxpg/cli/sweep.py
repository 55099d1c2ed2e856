"""`jaxpg sweep`."""

from dataclasses import replace
from typing import Annotated, Any

from cyclopts import Parameter

from jaxpg import checks
from jaxpg.cli import sweeping
from jaxpg.cli.arguments import Count, Json, OptionalCount, OptionalPath, OptionalReal, Seed
from jaxpg.cli.config import ConfigPath, saved_run
from jaxpg.cli.settings import Settings, choose_each, parse_grid
from jaxpg.runs.sweep_directory import SweepRecord

Words = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def _kept(typed: list[str]) -> list[int] | None:
    words = " ".join(typed).lower().replace(",", " ").split()
    return None if "all" in words else [checks.count("--keep", word, least=0) for word in words]


def sweep(
    env: str | None = None,
    *,
    config: ConfigPath = None,
    grid: Annotated[Words, Parameter(metavar="NAME=A,B,...")] = None,
    seeds: Count = 8,
    first_seed: Seed = 0,
    updates: OptionalCount = None,
    episodes: OptionalCount = None,
    solved: OptionalReal = None,
    out: OptionalPath = None,
    keep: Annotated[Words, Parameter(metavar="MEMBER")] = None,
    devices: OptionalCount = None,
    json: Json = False,
    settings: Settings | None = None,
) -> None:
    """Train a grid of settings and seeds as one program.

    Args:
        env: A gymnax id, SUITE/ID, or module:function for your own. Default: CartPole-v1.
        grid: Values to try, such as learning_rate=0.01,0.03 hidden=64,64x64
            env_params.gravity=5,10 algo=a2c,ppo.
        seeds: Seeds per setting.
        first_seed: Where they start.
        updates: How long each member trains. Default: the preset's, or 100.
        episodes: Fresh episodes that score each member. Default: the preset's, or 100.
        solved: The mean return that counts as solved. Default: the preset's.
        out: The directory for the results, or that of this sweep if it was stopped.
            Default: a new one under runs/.
        keep: Members to save as runs, by number, or all. The best is always saved.
        devices: Devices to share the members among. Default: all.
    """
    axes = parse_grid(grid or [], settings)
    algos = axes.get("algo") or [settings.algo if settings else None]
    limits: dict[str, Any] = {"updates": updates, "episodes": episodes, "solved": solved}
    presets = [
        replace(preset, **{name: x for name, x in limits.items() if x is not None})
        for preset in choose_each(env, settings, algos, saved_run(config))
    ]
    record = SweepRecord(presets, axes, first_seed, seeds, _kept(keep or []))
    sweeping.carry_out(record, out, devices, json)
