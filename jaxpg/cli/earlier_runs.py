"""The settings that a new run takes from an earlier one, which it repeats or starts from."""

from collections.abc import Collection
from dataclasses import replace

from jaxpg import env_ids
from jaxpg.cli import output, reopening
from jaxpg.options import NETWORK_OPTIONS, Inherited, keywords_of, value_of
from jaxpg.presets import Preset
from jaxpg.runs.record import Record

_PHYSICS = "env_params", "randomize"


def _is_on_its_environment(preset: Preset, record: Record) -> bool:
    if "env" in record.own:
        # Its module may be spelled otherwise, and a run from Python names no function at all.
        ours, theirs = (name.partition(":")[2] for name in (preset.env, record.env))
        return bool(ours) and theirs in ("", ours)
    return env_ids.same(preset.env, record.env)


def _taking(preset: Preset, record: Record, names: Collection[str]) -> Preset:
    """`preset` under these of the run's options, and under its physics where they apply."""
    names = {*names, *(_PHYSICS if _is_on_its_environment(preset, record) else ())}
    names &= keywords_of(preset.algo)
    tuned = {n: x if n in _PHYSICS else Inherited(value_of(x)) for n, x in preset.options.items()}
    taken = {name: x for name, x in record.preset.options.items() if name in names}
    return replace(preset, options=tuned | taken)


def _unnameable(record: Record) -> str:
    with_env = ["env_params"] if "env" in record.own else []
    return " and ".join(x for x in record.own if x not in (*reopening.NAMEABLE, *with_env))


def repeating(preset: Preset, record: Record, named: Collection[str]) -> Preset:
    if objects := _unnameable(record):
        raise ValueError(f"this run was made with your own {objects}: repeat it from Python")
    reopening.require_names(record.own, record.names, named)
    return _taking(preset, record, record.options)


def starting_from(preset: Preset, record: Record, named: Collection[str], is_tuned: bool) -> Preset:
    """All the run's settings if it is the same task and algorithm, and else just its networks'."""
    reopening.require_names(set(record.own) - {"critic"}, record.names, named)
    if objects := _unnameable(record):
        output.note(f"warning: the run to start from had your own {objects}, and this one has not")
    if is_tuned and preset.algo == record.algo and _is_on_its_environment(preset, record):
        preset = replace(preset, updates=record.plan.updates or preset.updates)
        return _taking(preset, record, record.options)
    return _taking(preset, record, NETWORK_OPTIONS)
