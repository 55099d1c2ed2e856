"""Policy gradient for two-player zero-sum matrix games, and the ruby riddle as one."""

from jaxpg.games.matrix import Metrics
from jaxpg.games.play import SelfPlay, State, self_play
from jaxpg.games.riddle import Riddle, ruby_riddle
from jaxpg.games.rules import exact_gradient, sampled_gradient

__all__ = [
    "Metrics",
    "Riddle",
    "SelfPlay",
    "State",
    "exact_gradient",
    "ruby_riddle",
    "sampled_gradient",
    "self_play",
]
