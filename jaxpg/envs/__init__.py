"""The `Environment` protocol and its spaces. gymnax's environments are adapted to it."""

from jaxpg.envs.protocol import Environment, TimeStep
from jaxpg.envs.spaces import Box, Discrete

__all__ = ["Box", "Discrete", "Environment", "TimeStep"]
