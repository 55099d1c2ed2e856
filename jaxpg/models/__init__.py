"""Policies and critics: the `Model` protocol, the built-in MLP, and Flax modules behind it."""

from jaxpg.models.mlp import MLP
from jaxpg.models.protocol import Model, Prediction

__all__ = ["MLP", "Model", "Prediction"]
