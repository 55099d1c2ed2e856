"""Builds a saved run's algorithm again. The user's own code is imported only if it is named."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from jaxpg import env_ids
from jaxpg.cli import own_code
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Record

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm
    from jaxpg.algorithms.state import State

NAMEABLE = "env", *own_code.NETWORKS
_TO_PLAY = "env", "env_params", "randomize", "policy"


def _again(what: str) -> Parameter:
    return Parameter(help=f"module:function again, for a run with your own {what}.")


@Parameter(name="*")
@dataclass(kw_only=True)
class OwnCode:
    env: Annotated[str | None, _again("environment")] = None
    policy: Annotated[str | None, _again("policy")] = None
    critic: Annotated[str | None, _again("critic")] = None


def require_names(
    needed: Collection[str], earlier: Mapping[str, str], named: Collection[str]
) -> None:
    """Raise unless all that is needed has been named. `earlier` has the names that were stored."""
    if missing := [kind for kind in NAMEABLE if kind in needed and kind not in named]:
        what = " and ".join(
            kind + (f" ({earlier[kind]})" if kind in earlier else "") for kind in missing
        )
        flags = " ".join(f"--{kind} module:function" for kind in missing)
        raise ValueError(
            f"this run has your own {what}, and opening a run imports nothing: name it again, "
            f"with {flags}"
        )


def names_given(code: OwnCode | None, own: Collection[str], env: str) -> dict[str, str]:
    """What the flags name, for a run on `env` that was made with the user's `own` objects."""
    named = {kind: name for kind, name in asdict(code or OwnCode()).items() if name is not None}
    if not own_code.is_own(named.get("env", ":")) and (
        "env" in own or env_ids.same(named["env"], env)
    ):
        del named["env"]
    if extra := [kind for kind in named if kind not in own]:
        raise ValueError(f"--{extra[0]} is for a run with your own {extra[0]}; this one has none")
    return named


def _build(record: Record, named: Mapping[str, str], keywords: dict[str, Any]) -> "Algorithm":
    require_names(record.own, record.names, named)
    objects, params = own_code.import_all(named)
    if "env" in named and "env_params" in record.own:
        objects["env_params"] = own_code.changed(params, keywords.get("env_params", {}))
    return record.build(**keywords | objects)


def to_train(record: Record, code: OwnCode | None, **keywords: Any) -> "Algorithm":
    return _build(record, names_given(code, record.own, record.env), keywords)


def to_play(
    run: RunDirectory, code: OwnCode | None, **keywords: Any
) -> tuple["Algorithm", "State"]:
    """Only the policy is read, so the batch need not fit this machine, nor the critic be named."""
    record = run.read_record()
    named = names_given(code, record.own, record.env)
    keywords |= dict.fromkeys(record.options.keys() & {"num_envs", "horizon", "minibatches"}, 1)
    algo = _build(replace(record, own=[x for x in record.own if x in _TO_PLAY]), named, keywords)

    from jaxpg.runs import saving

    return algo, saving.restore_learned(run, algo)
