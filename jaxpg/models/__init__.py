"""Policies and critics: the `Model` protocol, the built-in networks, and Flax modules."""

from jaxpg.models.mlp import MLP
from jaxpg.models.protocol import Model, Prediction
from jaxpg.models.rnn import RNN

__all__ = ["MLP", "RNN", "Model", "Prediction"]
