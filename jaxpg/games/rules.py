"""How the players' logits move: the two gradients, and an optimiser that converges."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpg.distributions import Categorical
from jaxpg.objectives import objective

Logits = Float[Array, " action"]
Pair = tuple[Logits, Logits]  # the row player's, and the column player's

_PULL = 0.002
_STABLE = 0.5  # optimism is stable while step size times coupling stays below 1/sqrt(3)
_GROWTH, _MOST_BOOST = 1.02, 30.0
# All the actions at the floor together keep under exp(-_DEPTH) of the probability. Any lower,
# they would take long to come back when needed, and denormals would slow a CPU.
_DEPTH = 14.0


def exact_gradient(logits: Logits, rewards: Float[Array, " action"]) -> Logits:
    """The gradient of expected reward, given what each action earns: `pi * (R - J)`.

    Args:
        logits: One player's.
        rewards: What each of its actions earns against the other player.
    """
    probs = Categorical(logits).probs()
    return probs * (rewards - (probs * rewards).sum())


def sampled_gradient(
    logits: Logits, actions: Int[Array, " play"], rewards: Float[Array, " play"]
) -> Logits:
    """REINFORCE's estimate of it from a batch of plays: `mean(r * (onehot(a) - pi))`.

    Args:
        logits: One player's.
        actions: Drawn from them.
        rewards: What each play earned.
    """
    return jax.grad(lambda logits: objective(Categorical(logits), actions, rewards).mean())(logits)


class _Memory(NamedTuple):
    gradient: Logits
    move: Logits
    trailing: Logits


def _floored(logits: Logits) -> Logits:
    return jnp.maximum(logits - logits.max(), -_DEPTH - math.log(len(logits)))


def _variance(logits: Logits, values: Array) -> Array:
    probs = Categorical(logits).probs()
    return (probs * (values - (probs * values).sum()) ** 2).sum()


def for_each_player(*optimizers: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.partition(dict(enumerate(optimizers)), (0, 1))


def optimistic(rates: tuple[Any, Any]) -> optax.GradientTransformation:
    """Descent on a pair of logits whose last iterate converges, where plain descent cycles.

    Each step adds the latest change in the gradient, which anticipates the other player's move.
    A pull toward a trailing copy damps the slow cycles that remain. And while the gradients
    respond only weakly to the moves, as in a large game, both rates are boosted.
    """

    def init(pair: Pair) -> Any:
        return jnp.ones(()), tuple(_Memory(0 * x, 0 * x, _floored(x)) for x in pair)

    def update(gradients: Pair, state: Any, pair: Pair) -> tuple[Pair, Any]:
        last_boost, memories = state
        changes = [now - memory.gradient for now, memory in zip(gradients, memories, strict=True)]
        moved = sum(map(_variance, pair, (memory.move for memory in memories)))
        response = sum(map(_variance, pair, changes)) * jnp.maximum(*rates) ** 2
        stable = lax.stop_gradient(_STABLE * jnp.sqrt(moved / (response + 1e-30)))
        boost = jnp.clip(jnp.minimum(stable, _GROWTH * last_boost), 1, _MOST_BOOST)

        def descend(logits: Logits, rate: Any, now: Logits, change: Logits, old: _Memory) -> Any:
            pull = _PULL * (old.trailing - logits)
            target = logits + pull - rate * (boost * now + last_boost * change)
            return _Memory(now, _floored(target) - logits, old.trailing - pull)

        row, column = map(descend, pair, rates, gradients, changes, memories)
        return (row.move, column.move), (boost, (row, column))

    return optax.GradientTransformation(init, update)
