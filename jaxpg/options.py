"""Every option of every algorithm, declared once with its default, its check and its help.

The Python keywords, the command line, sweeps and saved runs all read these declarations. This
module does not import JAX, so that `jaxpg --help` answers at once.
"""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from jaxpg import checks

Schedule = Callable[[Any], Any]  # as optax makes them, of the number of updates so far

ACTIVATIONS = (
    "relu",
    "tanh",
    "elu",
    "gelu",
    "leaky_relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "swish",
)
WEIGHT_INITS = ("lecun", "uniform", "orthogonal")
ENCODERS = ("mlp", "cnn")
MEMORIES = ("none", "gru", "lstm")
RETURNS = ("to_go", "trajectory")
BASELINES = ("leave_one_out", "value", "none")
NORMALIZATIONS = ("none", "batch", "episode")
BACKENDS = ("auto", "reference", "xla", "native", "fused")
# These shape the built-in network and the default optimiser, and no others.
MLP_OPTIONS = (
    "hidden",
    "activation",
    "weight_init",
    "scale_observations",
    "encoder",
    "channels",
    "memory",
)
GAUSSIAN_OPTIONS = ("initial_std", "min_std", "scale_actions")
TRUNK_OPTIONS = ("shared_trunk", "value_coef")
OPTIMIZER_OPTIONS = (
    "learning_rate",
    "critic_learning_rate",
    "adam_epsilon",
    "decay_updates",
    "max_grad_norm",
)
# The same weights give other actions if one of these changes.
MEANING_OPTIONS = ("activation", "scale_actions", "scale_observations")
# Saved weights go with these, wherever they are taken.
NETWORK_OPTIONS = (
    *MLP_OPTIONS,
    "scale_actions",
    "shared_trunk",
    "mask_actions",
    "normalize_observations",
)


_OBJECTS_HELP = {
    "env": 'A gymnax id, "SUITE/ID", an environment of a suite, or a `jaxpg.envs.Environment`.',
    "env_params": "The environment's parameters, or a dict of the fields to change.",
    "randomize": "Draws them for each episode: a dict of (low, high) by field, or a function "
    "`(key, env_params) -> env_params`.",
    "policy": "A Flax module from one observation to logits or a distribution, or to a pair of "
    "that and a value; a cell that gives the same; or a `Model`.",
    "critic": "A Flax module from one observation to one number, a cell, or a `Model`.",
    "optimizer": "An optax transformation, in place of Adam.",
    "mesh": "A `jax.sharding.Mesh` over which the environments are split.",
}


class Declaration(NamedTuple):
    help: str
    check: Callable[[str, Any], Any]
    traceable: bool  # changes no shape, so that it may be a tracer


class Inherited(NamedTuple):
    """An option's value that the caller did not give, so that it may go unused."""

    value: Any


def value_of(option: Any) -> Any:
    return option.value if isinstance(option, Inherited) else option


def _option(default: Any, check: Callable[..., Any], help: str, traceable: bool = False) -> Any:
    return field(default=default, metadata={"option": Declaration(help, check, traceable)})


def _real(default: float | None, check: Callable[..., Any], help: str) -> Any:
    return _option(default, check, help, traceable=True)


def _scheduled(default: float | None, check: Callable[..., Any], help: str) -> Any:
    return _real(default, partial(checks.number_or_schedule, check), help)


def value_at(setting: Any, updates: Any) -> Any:
    """Of an option that may be a schedule."""
    return setting(updates) if callable(setting) else setting


def _choice(choices: tuple[str, ...], help: str) -> Any:
    """The first choice is the default."""
    check = partial(checks.choice, choices=choices)
    return _option(choices[0], check, f"{help}: {', '.join(choices)}.")


@dataclass(frozen=True, eq=False)
class Options:
    """What all algorithms take. The fields with no declaration hold objects, not plain data."""

    env: Any
    _: KW_ONLY
    env_params: Any = None
    randomize: Any = None
    policy: Any = None
    critic: Any = None
    optimizer: Any = None
    mesh: Any = None

    num_envs: int = _option(64, checks.count, "Environments played in parallel.")
    hidden: tuple[int, ...] = _option((128,), checks.counts, "Widths of the MLP's hidden layers.")
    activation: str = _choice(ACTIVATIONS, "The MLP's activation")
    weight_init: str = _choice(WEIGHT_INITS, "How the MLP's weights start")
    encoder: str = _choice(ENCODERS, "What pictures and grids go through first")
    channels: int = _option(16, checks.count, "Of the first convolution. Later ones double it.")
    memory: str = _choice(MEMORIES, "What makes the last hidden layer recurrent")
    shared_trunk: bool = _option(False, checks.flag, "The critic is a second head on the policy.")
    value_coef: float = _real(0.5, checks.non_negative, "Weight of that head's loss.")
    initial_std: float = _real(
        1.0, checks.positive, "Starting deviation of continuous actions, in the MLP's units."
    )
    min_std: float = _real(0.05, checks.non_negative, "The floor under that deviation.")
    scale_actions: bool = _option(
        True, checks.flag, "The MLP acts in half-widths of a finite Box, from its centre."
    )
    scale_observations: bool = _option(
        True, checks.flag, "The MLP brings pixels, and large counts or coordinates, near one."
    )
    mask_actions: bool = _option(
        True, checks.flag, "An observation's action_mask rules out the actions that it forbids."
    )
    learning_rate: float | Schedule | None = _scheduled(
        None,
        checks.non_negative,
        "Adam's step size. Without one: 0.01, or 0.003 for continuous actions.",
    )
    critic_learning_rate: float | Schedule | None = _scheduled(
        None, checks.non_negative, "The critic's step size, if not the policy's."
    )
    adam_epsilon: float = _real(1e-8, checks.positive, "Gradients below this take shorter steps.")
    decay_updates: int | None = _option(
        None, checks.count, "Updates over which step sizes fall linearly to a twentieth."
    )
    max_grad_norm: float | None = _real(None, checks.positive, "Clip gradients to this norm.")
    gamma: float = _real(0.99, checks.fraction, "Discount, from 0 to 1.")
    entropy_coef: float | Schedule | None = _scheduled(
        None, checks.real, "Weight of the entropy bonus. Without one, it fades from 0.04 to 0."
    )
    normalize_observations: bool = _option(
        False, checks.flag, "Standardise observations by their running mean and deviation."
    )
    scale_rewards: bool = _option(
        False, checks.flag, "Divide rewards by the running size of their discounted sum."
    )
    backend: str = _choice(BACKENDS, "What computes the stages")

    given: ClassVar[frozenset[str]] = frozenset()  # the keywords that the caller wrote

    @classmethod
    def from_keywords(cls, *env: Any, **keywords: Any) -> Self:
        """Options that know which of them were given, even if with the default value."""
        options = cls(*env, **{name: value_of(x) for name, x in keywords.items()})
        given = frozenset(name for name, x in keywords.items() if not isinstance(x, Inherited))
        object.__setattr__(options, "given", given)
        return options

    def completed(self, discrete: bool) -> Self:
        """With the defaults that depend on the task, or on other options, filled in."""
        options = copy.copy(self)
        if self.learning_rate is None:
            # Larger steps can throw a Gaussian's mean out of its Box, where nothing pulls it back.
            object.__setattr__(options, "learning_rate", 0.01 if discrete else 0.003)
        if self.entropy_coef is None and self.optimizer is not None:
            object.__setattr__(options, "entropy_coef", 0.0)  # the fading bonus is there for Adam
        return options

    def __post_init__(self) -> None:
        declared = self.declarations()
        for entry in fields(self):
            value = getattr(self, entry.name)
            if entry.name in declared and not (value is None and "None" in str(entry.type)):
                object.__setattr__(self, entry.name, declared[entry.name].check(entry.name, value))

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """The options that are plain data. A subclass may change a default without redeclaring."""
        return {
            entry.name: entry.metadata["option"]
            for parent in reversed(cls.__mro__[:-1])
            for entry in fields(parent)
            if entry.metadata
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in cls.declarations()}

    @classmethod
    def help_for(cls, name: str) -> str:
        return _OBJECTS_HELP.get(name) or cls.declarations()[name].help

    def refuse(self, unused: Mapping[str, str]) -> None:
        """Raise if any of these options, which come with reasons, was given and not turned off."""
        for name, reason in unused.items():
            value = getattr(self, name)
            is_off = value is None or value is False or (name == "memory" and value == "none")
            if name in self.given and not is_off:
                raise ValueError(f"{name} has no effect {reason}")


@dataclass(frozen=True, eq=False, kw_only=True)
class ReinforceOptions(Options):
    horizon: int | None = _option(
        None, checks.count, "Cut training episodes at this step, and not the environment's limit."
    )
    returns: str = _choice(RETURNS, "What weights each step")
    baseline: str = _choice(BASELINES, "What is subtracted from the return")
    normalize: str = _choice(NORMALIZATIONS, "Over what the weights are standardised")


@dataclass(frozen=True, eq=False, kw_only=True)
class A2COptions(Options):
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    learning_rate: float | Schedule = 0.003
    # With one step per update, a slower critic lags.
    critic_learning_rate: float | Schedule | None = 0.02
    max_grad_norm: float | None = 0.5
    rollout_steps: int = _option(128, checks.count, "Steps per environment per update.")
    gae_lambda: float = _real(1.0, checks.fraction, "How far advantages look ahead, from 0 to 1.")
    normalize_advantages: bool = _option(
        True, checks.flag, "Standardise the advantages of each batch."
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class PPOOptions(A2COptions):
    critic_learning_rate: float | Schedule | None = None
    adam_epsilon: float = 1e-5  # or, once a task is solved, noise takes full steps and can undo it
    rollout_steps: int = 32
    gae_lambda: float = 0.98
    epochs: int = _option(4, checks.count, "Passes over each batch.")
    minibatches: int = _option(4, checks.count, "Gradient steps per pass.")
    clip: float | Schedule = _scheduled(
        0.2, checks.positive, "How far the probability ratio may move from 1."
    )
    target_kl: float | None = _real(
        None, checks.positive, "End an update once a minibatch's estimated KL passes this."
    )


ALGORITHMS: Mapping[str, type[Options]] = {
    "reinforce": ReinforceOptions,
    "a2c": A2COptions,
    "ppo": PPOOptions,
}


def keywords_of(algorithm: str) -> set[str]:
    return {entry.name for entry in fields(ALGORITHMS[algorithm])}


def shared_out(algorithms: Sequence[str], keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each algorithm, the keywords that it has. Raises if none has one of them."""
    check_keywords(algorithms[0], set(keywords).difference(*map(keywords_of, algorithms)))
    return [{n: x for n, x in keywords.items() if n in keywords_of(algo)} for algo in algorithms]


def check_keywords(algorithm: str, names: Iterable[str]) -> None:
    """Raise, naming the option, unless the algorithm has every one of them."""
    known = {name: keywords_of(name) for name in ALGORITHMS}
    for name in sorted(set(names) - known[algorithm]):
        if owners := [owner for owner in known if name in known[owner]]:
            raise TypeError(f"{algorithm} has no option {name}; it is for {' and '.join(owners)}")
        nearest = difflib.get_close_matches(name, known[algorithm], n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise TypeError(f"{algorithm} has no option {name}{hint}")
