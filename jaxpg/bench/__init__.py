"""Measuring: what `jaxpg bench` runs, and what an update would cost on a card that is not there."""

from jaxpg.backends.cards import card
from jaxpg.bench.compiled import Cost, cost

__all__ = ["Cost", "card", "cost"]
