"""Every option of every algorithm, declared once with its default, its check and its help.

The Python keywords, the command line, sweeps and saved runs all read these declarations. This
module does not import JAX, so that `jaxpg --help` answers at once.
"""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from jaxpg import checks

ACTIVATIONS = ("relu", "tanh")
WEIGHT_INITS = ("lecun", "uniform")
RETURNS = ("to_go", "trajectory")
BASELINES = ("leave_one_out", "value", "none")
NORMALIZATIONS = ("none", "batch", "episode")
# These shape the built-in network and the default optimiser, and no others.
MLP_OPTIONS = ("hidden", "activation", "weight_init")
OPTIMIZER_OPTIONS = ("learning_rate", "critic_learning_rate", "decay_updates", "max_grad_norm")


class Declaration(NamedTuple):
    help: str
    check: Callable[[str, Any], Any]
    traceable: bool  # changes no shape, so that it may be a tracer


def _option(default: Any, check: Callable[..., Any], help: str, traceable: bool = False) -> Any:
    return field(default=default, metadata={"option": Declaration(help, check, traceable)})


def _real(default: float | None, check: Callable[..., Any], help: str) -> Any:
    return _option(default, check, help, traceable=True)


def _choice(choices: tuple[str, ...], help: str) -> Any:
    """The first choice is the default."""
    check = partial(checks.choice, choices=choices)
    return _option(choices[0], check, f"{help}: {', '.join(choices)}.")


@dataclass(frozen=True, eq=False)
class Options:
    """What all algorithms take. The fields with no declaration hold objects, not plain data."""

    env: Any  # a gymnax id, or an environment
    _: KW_ONLY
    env_params: Any = None  # its parameters, or a dict of the fields to change
    policy: Any = None  # a Flax module from one observation to logits or a distribution
    critic: Any = None  # a Flax module from one observation to one number
    optimizer: Any = None  # an optax transformation
    mesh: Any = None  # a jax.sharding.Mesh over which the environments are split

    num_envs: int = _option(64, checks.count, "Environments played in parallel.")
    hidden: tuple[int, ...] = _option((128,), checks.counts, "Widths of the MLP's hidden layers.")
    activation: str = _choice(ACTIVATIONS, "The MLP's activation")
    weight_init: str = _choice(WEIGHT_INITS, "How the MLP's weights start")
    initial_std: float = _real(1.0, checks.positive, "Starting deviation of continuous actions.")
    learning_rate: float = _real(0.01, checks.non_negative, "Adam's step size.")
    critic_learning_rate: float | None = _real(
        None, checks.non_negative, "The critic's step size, if not the policy's."
    )
    decay_updates: int | None = _option(
        None, checks.count, "Updates over which step sizes fall linearly to a twentieth."
    )
    max_grad_norm: float | None = _real(None, checks.positive, "Clip gradients to this norm.")
    gamma: float = _real(0.99, checks.fraction, "Discount, from 0 to 1.")
    entropy_coef: float = _real(0.0, checks.real, "Weight of the entropy bonus.")
    normalize_observations: bool = _option(
        False, checks.flag, "Standardise observations by their running mean and deviation."
    )
    scale_rewards: bool = _option(
        False, checks.flag, "Divide rewards by the running size of their discounted sum."
    )
    backend: str = _choice(("auto", "xla", "fused"), "Whether to use the fused GPU kernels")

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

    def refuse(self, *names: str, because: str) -> None:
        """Raise if any of these options was set, since it would have no effect."""
        for name in names:
            value, default = getattr(self, name), getattr(type(self), name)
            if value is not None and (type(value) is not type(default) or value != default):
                raise ValueError(f"{name} has no effect {because}")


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
    learning_rate: float = 0.001
    critic_learning_rate: float | None = 0.01  # with one step per update, a slower one lags
    max_grad_norm: float | None = 0.5
    rollout_steps: int = _option(16, checks.count, "Steps per environment per update.")
    gae_lambda: float = _real(0.95, checks.fraction, "How far advantages look ahead, from 0 to 1.")
    normalize_advantages: bool = _option(
        False, checks.flag, "Standardise the advantages of each batch."
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class PPOOptions(A2COptions):
    learning_rate: float = 0.003
    critic_learning_rate: float | None = None
    rollout_steps: int = 32
    normalize_advantages: bool = True
    epochs: int = _option(4, checks.count, "Passes over each batch.")
    minibatches: int = _option(4, checks.count, "Gradient steps per pass.")
    clip: float = _real(0.2, checks.positive, "How far the probability ratio may move from 1.")


ALGORITHMS: Mapping[str, type[Options]] = {
    "reinforce": ReinforceOptions,
    "a2c": A2COptions,
    "ppo": PPOOptions,
}


def check_keywords(algorithm: str, names: Iterable[str]) -> None:
    """Raise, naming the option, unless the algorithm has every one of them."""
    known = {name: {entry.name for entry in fields(kind)} for name, kind in ALGORITHMS.items()}
    for name in sorted(set(names) - known[algorithm]):
        if owners := [owner for owner in known if name in known[owner]]:
            raise TypeError(f"{algorithm} has no option {name}; it is for {' and '.join(owners)}")
        nearest = difflib.get_close_matches(name, known[algorithm], n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise TypeError(f"{algorithm} has no option {name}{hint}")
