"""What a run's `run.json` holds: plain data from which its algorithm can be built again."""

import dataclasses
import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpg import checks
from jaxpg.options import ALGORITHMS, MEANING_OPTIONS, Inherited, value_of
from jaxpg.presets import Preset
from jaxpg.runs import migrations

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm

FORMAT = 2
_EVALUATIONS = 20  # in a run that keeps its best state, and does not say how often to look


def _versions(*others: str) -> dict[str, str]:
    libraries = "jaxpg", "jax", "flax", "optax", "gymnax", "orbax-checkpoint", *others
    return {"python": platform.python_version()} | {x: metadata.version(x) for x in libraries}


def _encoded(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return {"dtype": value.dtype.name, "values": np.asarray(value).tolist()}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError("not plain data")


def decoded(env_params: Mapping[str, Any]) -> dict[str, Any]:
    """Stored parameters as the environment takes them. This starts JAX."""
    import jax.numpy as jnp

    return {
        name: jnp.asarray(x["values"], x["dtype"]) if isinstance(x, dict) else x
        for name, x in env_params.items()
    }


def check_format(version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"it has format {version}, newer than {newest}: upgrade jaxpg")


def _plain_env_params(algo: "Algorithm") -> dict[str, Any] | None:
    """Every field, or None if the environment's defaults cannot be changed into these."""
    params, default = algo.env_params, algo.task.default_params
    if params is None:
        return {}
    if type(params) is not type(default) or not dataclasses.is_dataclass(params):
        return None
    plain = {}
    for name in (x.name for x in dataclasses.fields(params)):
        try:
            plain[name] = _encoded(getattr(params, name))
        except TypeError:
            # A suite makes its own objects again, such as a simulator's model.
            if not (algo.task.suite and getattr(params, name) is getattr(default, name)):
                return None
    return plain


def _plain_ranges(algo: "Algorithm") -> dict[str, list[float]]:
    return {name: [x.low, x.high] for name, x in getattr(algo.task, "ranges", {}).items()}


@dataclass(frozen=True)
class Plan:
    """How a run is to be trained, apart from its algorithm."""

    updates: int | None = None
    seed: int | None = None  # None if the first state came from elsewhere
    episodes: int = 100  # per evaluation
    target_return: float | None = None
    devices: int = 1
    tensorboard: bool = False
    eval_every: int | None = None
    keep_best: bool = False
    start_from: str | None = None  # the run whose weights it began with
    start_update: int | None = None  # how far that had come

    def __post_init__(self) -> None:
        if self.keep_best and not self.eval_every:
            object.__setattr__(self, "eval_every", max((self.updates or 0) // _EVALUATIONS, 1))


@dataclass(frozen=True, eq=False)
class Record:
    algo: str
    env: str  # an id; for a user's own, only a reminder that is never imported
    options: dict[str, Any]
    env_params: dict[str, Any] | None
    own: list[str]  # the keywords whose objects cannot be stored
    plan: Plan
    randomize: dict[str, list[float]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=_versions)
    networks: dict[str, str] = field(default_factory=dict)  # reminders of a user's own, as for env
    newer_options: frozenset[str] = frozenset()  # those that its release did not have; not stored

    @classmethod
    def of(cls, algo: "Algorithm", plan: Plan, names: Mapping[str, str] | None = None) -> "Record":
        """`names` says what the user's own env, policy and critic were imported as."""
        from jaxpg.envs.resolve import canonical_id

        given, env_params, networks = algo.options, _plain_env_params(algo), dict(names or {})
        options = {name: getattr(given, name) for name in given.declarations()}
        options["hidden"] = list(given.hidden)
        own = [x for x in ("policy", "critic", "optimizer") if getattr(given, x) is not None]
        for name in [name for name, value in options.items() if callable(value)]:
            own.append(name)
            options[name] = float(options[name](0))  # only a reminder of the schedule
        if env_params is None:
            own.append("env_params")
        if callable(given.randomize):
            own.append("randomize")
        if isinstance(given.env, str):
            name = canonical_id(given.env)
        else:
            name, own = networks.pop("env", type(given.env).__name__), ["env", *own]
        versions = _versions(*filter(None, [algo.task.suite]))
        ranges = _plain_ranges(algo)
        return cls(algo.name, name, options, env_params, own, plan, ranges, versions, networks)

    def to_json(self) -> str:
        data = {"format": FORMAT} | dataclasses.asdict(self)
        del data["newer_options"]
        return json.dumps(data, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> "Record":
        data = json.loads(text)
        check_format(data.pop("format"), FORMAT)
        algo = checks.choice("algo", data["algo"], ALGORITHMS)
        options = migrations.upgraded_options(algo, data["options"])
        newer = frozenset(options.keys() - data["options"].keys())
        data |= {"algo": algo, "options": options, "plan": Plan(**data["plan"])}
        return cls(**data, newer_options=newer)

    @property
    def names(self) -> dict[str, str]:
        """Of the user's own env, policy and critic, as far as they are known."""
        return ({"env": self.env} if "env" in self.own else {}) | self.networks

    def settings(self) -> dict[str, Any]:
        """What decides how it trains, by name. The user's own objects are only listed."""
        env = "your own" if "env" in self.own else self.env
        found = {"algo": self.algo, "env": env, "own objects": self.own} | self.options
        del found["backend"]
        found["randomize"] = json.dumps(self.randomize)
        for name, value in (self.env_params or {}).items():
            found[f"env_params.{name}"] = value["values"] if isinstance(value, dict) else value
        return found

    def difference(self, saved: "Record", unused: Iterable[str]) -> str | None:
        """A setting in which `saved` trains differently, apart from the `unused` options."""
        ours, theirs = self.settings(), saved.settings()
        for found in ours, theirs:
            found["entropy_coef"] = found["entropy_coef"] or 0.0  # where the fading bonus ends
        for name, value in ours.items():
            matters = name in theirs and name not in (*unused, *saved.newer_options)
            if matters and not np.array_equal(value, theirs[name]):
                return f"{name} is {theirs[name]!r} there, and {value!r} here"
        return None

    @property
    def preset(self) -> Preset:
        """Its settings, to be overridden. The `env_params` among them are yet to be `decoded`."""
        options: dict[str, Any] = {name: Inherited(value) for name, value in self.options.items()}
        if self.options["backend"] in ("fused", "native"):  # so that a run opens on any machine
            options["backend"] = Inherited("auto")
        physics = {"env_params": self.env_params, "randomize": self.randomize}
        return Preset(self.env, self.algo, options | {n: x for n, x in physics.items() if x})

    def check_weights_suit(self, given: Mapping[str, Any]) -> None:
        """Raise if the run's weights would mean something else under these options."""
        declared = ALGORITHMS[self.algo].declarations()
        for name in given.keys() & {*MEANING_OPTIONS, "normalize_observations"}:
            if declared[name].check(name, value_of(given[name])) != self.options[name]:
                raise ValueError(
                    f"{name} cannot be changed from {self.options[name]!r}: the saved weights "
                    "would mean something else"
                )

    def build(self, **given: Any) -> "Algorithm":
        """The algorithm again. `given` supplies the objects in `own`, and overrides options."""
        passed = {name for name, x in given.items() if x is not None or name == "randomize"}
        if missing := [name for name in self.own if name not in passed]:
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise ValueError(
                f"this run was made with your own {' and '.join(missing)}, which it does not "
                f"store: use jaxpg.load(directory, {keywords})"
            )
        self.check_weights_suit(given)
        options = dict(self.preset.options)
        if self.env_params:
            options["env_params"] = decoded(self.env_params)
        return Preset(self.env, self.algo, options).build(**given)
