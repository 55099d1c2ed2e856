"""Dennis Shasha's ruby riddle, as a matrix game."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxpg import checks

_BOXES = 3
_MOST_ENTRIES = 200_000_000  # 0.8 GB as float32, and self-play makes a few copies


class Riddle(NamedTuple):
    payoff: Int[np.ndarray, "guess placement"]  # the rubies that the guesser wins
    guesses: Int[np.ndarray, "guess 3"]
    placements: Int[np.ndarray, "placement 3"]


def _refuse_above(entries: int, rubies: int) -> None:
    if entries > _MOST_ENTRIES:
        raise ValueError(
            f"rubies={rubies} makes a payoff table of at least {entries:.2g} entries, too large to "
            f"hold: the limit is {_MOST_ENTRIES:.0g}"
        )


def ruby_riddle(rubies: int = 30, minimum: int = 2, gap: int = 6) -> Riddle:
    """The placer splits `rubies` among three boxes, and the guesser names a number for each.

    The guesser wins the number named for each box that holds at least as many.

    Args:
        rubies: How many there are.
        minimum: Every box holds at least this many.
        gap: One box holds exactly this many more than another.
    """
    rubies = checks.count("rubies", rubies)
    minimum, gap = checks.count("minimum", minimum, least=0), checks.count("gap", gap, least=0)
    _refuse_above(rubies**_BOXES, rubies)
    splits = ((low, low + gap, rubies - 2 * low - gap) for low in range(minimum, rubies + 1))
    orders = {x for split in splits if split[2] >= minimum for x in itertools.permutations(split)}
    if not orders:
        raise ValueError(
            f"the rules allow no placement: minimum={minimum} and gap={gap} need at least "
            f"{_BOXES * minimum + gap} rubies, not {rubies}"
        )
    _refuse_above(rubies**_BOXES * len(orders), rubies)
    placements, numbers = np.array(sorted(orders)), np.arange(1, rubies + 1, dtype=np.int32)
    first, second, third = (numbers[:, None] * (numbers[:, None] <= box) for box in placements.T)
    payoff = first[:, None, None] + second[:, None] + third
    guesses = 1 + np.indices((rubies,) * _BOXES).reshape(_BOXES, -1).T
    return Riddle(payoff.reshape(len(guesses), -1), guesses, placements)
