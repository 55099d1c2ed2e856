"""Plays episodes to be looked at, with memory that grows with their length and not their limit."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg import rollout, streams
from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.backends import reference
from jaxpg.models import Prediction


class Moment(NamedTuple):
    observation: PyTree  # before a step
    state: PyTree  # after it, so that the last one shows how the episode ended
    reward: float


def episodes(
    algo: Algorithm, state: State, key: Array, count: int, most_steps: int, greedy: bool
) -> list[list[Moment]]:
    def predict(state: State, memory: PyTree, observation: PyTree) -> Prediction:
        choices, memory = algo.distribution(state, observation, memory=memory)
        return Prediction(memory, choices)

    policy: Any = SimpleNamespace(initial_memory=algo.initial_memory, predict=predict)
    player = partial(rollout.Player, algo.task, policy, greedy=greedy)

    @jax.jit
    def play_block(state: State, position: Any, seed: Array, block: int) -> Any:
        def step(position: Any, draw: PyTree) -> Any:
            after, record = reference.step(player(state), position, draw)
            return after, (
                position.alive,
                Moment(position.observation, after.state, record.reward),
            )

        return lax.scan(step, position, player(state).draws(seed, block))

    def moments(position: Any, seed: Array) -> Iterator[Moment]:
        for block in itertools.count():
            position, played = play_block(state, position, seed, block)
            alive, stacked = jax.device_get(played)
            for time in range(alive.sum()):
                yield jax.tree.map(lambda x: x[time], stacked)  # noqa: B023
            if not position.alive:
                return

    start, seeds = jax.jit(player(state).start), streams.seeds(streams.root(key), 0, count)
    return [list(itertools.islice(moments(start(seed), seed), most_steps)) for seed in seeds]
