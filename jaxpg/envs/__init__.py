"""The `Environment` protocol and its spaces. Each suite's environments are adapted to it."""

from jaxpg.envs.functions import from_functions
from jaxpg.envs.protocol import Environment, TimeStep
from jaxpg.envs.spaces import Box, Discrete

__all__ = ["Box", "Discrete", "Environment", "TimeStep", "from_functions"]
