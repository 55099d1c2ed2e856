"""Policy gradient for two-player zero-sum matrix games, and the ruby riddle as one."""

from jaxpg.games.matrix import GameMetrics
from jaxpg.games.play import GameState, SelfPlay, self_play
from jaxpg.games.riddle import Riddle, ruby_riddle
from jaxpg.games.rules import exact_gradient, sampled_gradient
from jaxpg.games.solving import Solution, solve

__all__ = [
    "GameMetrics",
    "GameState",
    "Riddle",
    "SelfPlay",
    "Solution",
    "exact_gradient",
    "ruby_riddle",
    "sampled_gradient",
    "self_play",
    "solve",
]
