"""The algorithms by name."""

from collections.abc import Callable

from jaxpg.algorithms.a2c import a2c
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.ppo import ppo
from jaxpg.algorithms.reinforce import reinforce

BY_NAME: dict[str, Callable[..., Algorithm]] = {"reinforce": reinforce, "a2c": a2c, "ppo": ppo}
