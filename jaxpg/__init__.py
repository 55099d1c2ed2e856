"""Policy-gradient reinforcement learning as pure JAX functions.

Names load on first use. Importing gymnax starts JAX's backend, and the command line must be
able to print its help, and choose its devices, before that happens.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxpg import bench, envs, games, gradient, objectives, returns, rollout
    from jaxpg.algorithms.a2c import a2c
    from jaxpg.algorithms.algorithm import Algorithm
    from jaxpg.algorithms.metrics import Metrics
    from jaxpg.algorithms.ppo import ppo
    from jaxpg.algorithms.reinforce import reinforce
    from jaxpg.algorithms.state import State
    from jaxpg.distributions import Categorical, Distribution, Gaussian, MultiCategorical
    from jaxpg.models import MLP, RNN, Model, Prediction
    from jaxpg.presets import preset
    from jaxpg.rollout import Trajectory
    from jaxpg.runs.saving import load, save
    from jaxpg.runs.training import fit
    from jaxpg.sweeps import sweep

__all__ = [
    "MLP",
    "RNN",
    "Algorithm",
    "Categorical",
    "Distribution",
    "Gaussian",
    "Metrics",
    "Model",
    "MultiCategorical",
    "Prediction",
    "State",
    "Trajectory",
    "a2c",
    "bench",
    "envs",
    "fit",
    "games",
    "gradient",
    "load",
    "objectives",
    "ppo",
    "preset",
    "reinforce",
    "returns",
    "rollout",
    "save",
    "sweep",
]

_HOMES = {
    "MLP": "models",
    "RNN": "models",
    "Algorithm": "algorithms.algorithm",
    "Categorical": "distributions",
    "Distribution": "distributions",
    "Gaussian": "distributions",
    "Metrics": "algorithms.metrics",
    "Model": "models",
    "MultiCategorical": "distributions",
    "Prediction": "models",
    "State": "algorithms.state",
    "Trajectory": "rollout",
    "a2c": "algorithms.a2c",
    "fit": "runs.training",
    "load": "runs.saving",
    "ppo": "algorithms.ppo",
    "preset": "presets",
    "reinforce": "algorithms.reinforce",
    "save": "runs.saving",
    "sweep": "sweeps",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"jaxpg.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"jaxpg.{name}")
    raise AttributeError(f"module 'jaxpg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
