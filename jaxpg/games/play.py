"""Self-play: two softmax policies that improve against each other at the same time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, PyTree

from jaxpg import backends, checks, streams
from jaxpg.distributions import Categorical
from jaxpg.games import rules
from jaxpg.games.matrix import Game, GameMetrics
from jaxpg.games.rules import Logits

# The row's and the column's. On the riddle, a vanilla placer any faster can trap the guesser.
_LEARNING_RATES = {"optimistic": (1.0, 1.0), "vanilla": (0.03, 0.005)}
_BATCH_SIZE = 4096
_NEVER = -1000.0  # a finite logit whose probability is exactly zero


class GameState(struct.PyTreeNode):
    row_logits: Logits
    column_logits: Logits
    opt_state: PyTree
    key: Array

    def strategies(self) -> tuple[Array, Array]:
        """The row player's probabilities, and the column player's."""
        return Categorical(self.row_logits).probs(), Categorical(self.column_logits).probs()


class SelfPlay(NamedTuple):
    """Pure, compiled functions. A step's metrics describe the strategies that it started from."""

    init: Callable[..., GameState]  # (key, row_logits=None, column_logits=None)
    step: Callable[[GameState], tuple[GameState, GameMetrics]]
    train: Callable[[GameState, int], tuple[GameState, GameMetrics]]
    evaluate: Callable[[GameState], GameMetrics]


def _vector(name: str, values: Any, size: int) -> Array:
    if (vector := jnp.asarray(values, float)).shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), one per action, not {vector.shape}")
    return vector


def _fixed_logits(name: str, probs: Any, size: int) -> Logits | None:
    if probs is None:
        return None
    logits = jnp.log(_vector(name, probs, size))
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(probs)):
        known = np.asarray(probs, float)
        if not (known.min() >= 0 and abs(known.sum() - 1) < 1e-3):
            raise ValueError(f"{name} must be probabilities: at least 0, with sum 1")
    return logits


class _Player:
    def __init__(self, side: str, size: int, fixed: Any, rate: Any, default_rate: float) -> None:
        if fixed is not None and rate is not None:
            raise ValueError(f"{side}_learning_rate has no effect with fixed_{side}")
        self.side, self.size = side, size
        self.fixed = _fixed_logits(f"fixed_{side}", fixed, size)
        rate = default_rate if rate is None else rate
        self.rate = checks.non_negative(f"{side}_learning_rate", rate)

    def start(self, logits: Any) -> Logits:
        if logits is None:
            logits = jnp.zeros(self.size) if self.fixed is None else self.fixed
        elif self.fixed is not None:
            raise ValueError(f"{self.side}_logits has no effect with fixed_{self.side}")
        logits = _vector(f"{self.side}_logits", logits, self.size)
        return jnp.maximum(logits, logits.max() + _NEVER)

    def moved(self, logits: Logits, update: Logits) -> Logits:
        return logits + update if self.fixed is None else logits


def self_play(
    payoff: Any,
    *,
    gradient: str = "exact",
    method: str = "optimistic",
    row_learning_rate: Any = None,
    column_learning_rate: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    fixed_row: Any = None,
    fixed_column: Any = None,
    backend: str = "auto",
) -> SelfPlay:
    """Policy gradient for both players of a zero-sum game. The row player maximises `payoff`.

    Args:
        payoff: A matrix of what the row player wins from the column player.
        gradient: "exact", or "sampled" from plays of the game.
        method: "optimistic" follows the natural gradient, and its last iterate converges.
            "vanilla" gives the plain gradient to Adam, and cycles around a mixed equilibrium.
        row_learning_rate, column_learning_rate: Step sizes. Payoffs are centred and divided by
            their range, so one rate suits any scale.
        optimizer: An optax transformation for the vanilla method to use in place of Adam.
        batch_size: Plays per step, for a sampled gradient. Default: 4096.
        fixed_row, fixed_column: Probabilities to hold a player at. The other then learns a best
            response.
        backend: "auto", "native" for one CPU kernel, or "xla" or "reference" for a plain `scan`.

    Example:
        >>> algo = jaxpg.games.self_play([[2, -1], [-1, 1]])
        >>> state, metrics = algo.train(algo.init(jax.random.key(0)), 2000)
        >>> print(f"{algo.evaluate(state).value:.2f}")
        0.20
    """
    method = checks.choice("method", method, _LEARNING_RATES)
    gradient = checks.choice("gradient", gradient, ("exact", "sampled"))
    if gradient == "exact" and batch_size is not None:
        raise ValueError('batch_size has no effect without gradient="sampled"')
    plays = checks.count("batch_size", _BATCH_SIZE if batch_size is None else batch_size)
    backend = checks.choice("backend", backend, ("auto", "reference", "xla", "native"))
    stages = backends.resolve(backend)
    game = Game.of(payoff)
    (rows, columns), defaults = game.table.shape, _LEARNING_RATES[method]
    row = _Player("row", rows, fixed_row, row_learning_rate, defaults[0])
    column = _Player("column", columns, fixed_column, column_learning_rate, defaults[1])
    if optimizer is not None:
        if method != "vanilla" or row_learning_rate is not None or column_learning_rate is not None:
            raise ValueError('optimizer needs method="vanilla", and sets its own learning rate')
        joint = rules.for_each_player(optimizer, optimizer)
    elif method == "vanilla":
        joint = rules.for_each_player(optax.adam(row.rate), optax.adam(column.rate))
    else:
        joint = rules.optimistic((row.rate, column.rate))

    @jax.jit
    def init(key: Array, row_logits: Any = None, column_logits: Any = None) -> GameState:
        logits = row.start(row_logits), column.start(column_logits)
        return GameState(*logits, joint.init(logits), streams.typed(key))

    def directions(game: Game, logits: Any, rewards: Any, key: Array) -> Any:
        # A softmax's natural gradient is each action's reward, up to a constant.
        if gradient == "exact":
            return map(rules.exact_gradient, logits, rewards) if method == "vanilla" else rewards
        keys = jax.random.split(key)
        actions = [Categorical(x).sample(k, (plays,)) for x, k in zip(logits, keys, strict=True)]
        if method == "vanilla":
            won = game.table[*actions]
            return map(rules.sampled_gradient, logits, actions, (won, -won))
        counts = (jnp.bincount(a, length=len(x)) for a, x in zip(actions, logits, strict=True))
        return game.rewards(*(count / plays for count in counts))

    @jax.jit
    def step(game: Game, state: GameState) -> tuple[GameState, GameMetrics]:
        key, play_key = jax.random.split(state.key) if gradient == "sampled" else (state.key,) * 2
        logits, strategies = (state.row_logits, state.column_logits), state.strategies()
        rewards = game.rewards(*strategies)
        downhill = tuple(-x for x in directions(game, logits, rewards, play_key))
        updates, opt_state = joint.update(downhill, state.opt_state, logits)
        moved = row.moved(logits[0], updates[0]), column.moved(logits[1], updates[1])
        state = GameState(*moved, opt_state, key)
        return state, game.metrics(strategies[0], rewards)

    @partial(jax.jit, static_argnums=2)
    def compiled_train(
        game: Game, state: GameState, num_updates: int
    ) -> tuple[GameState, GameMetrics]:
        return stages.scan(lambda state, _: step(game, state), state, None, num_updates)

    def train(state: GameState, num_updates: int) -> tuple[GameState, GameMetrics]:
        return compiled_train(game, state, checks.count("num_updates", num_updates))

    # The game is an argument, since a large constant is slow to compile.
    return SelfPlay(init, partial(step, game), train, lambda state: step(game, state)[1])
