"""The three kinds of rollout, each on the kernel that repeats a player's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.gpu.steps import Stepper, layout_for
from jaxpg.backends.interface import Playable
from jaxpg.backends.lanes import lanewise
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.xla import batching, shallow
from jaxpg.backends.xla.rollout import BlockPlayer
from jaxpg.backends.xla.shallow import Shallow
from jaxpg.backends.xla.tuning import ACCELERATOR
from jaxpg.distributions import Categorical
from jaxpg.models import Prediction
from jaxpg.streams import Seeds

_MOST_BLOCKS_AT_ONCE, _MOST_STEPS_AT_ONCE = 25, 2**24  # when episodes are only added up


def _predictor(player: Playable) -> Callable[[Any], Prediction]:
    model, params = player.model, player.params
    if shallow.unsupported_reason(model, params):
        return lambda position: model.predict(params, position.memory, position.observation)
    packed = Shallow.pack(model, params)  # which has one logit fewer to compute and to store

    def predict(position: Any) -> Prediction:
        sums = shallow.features(model, position.observation) @ packed.inner[:-1] + packed.inner[-1]
        outputs = jnp.maximum(sums, 0) @ packed.outer + packed.bias
        return packed.prediction(model, outputs, shallow.mask_in(model, position.observation))

    return predict


class Rollout:
    """A player's step, made ready for the kernel. Raises `UnsupportedError` if it cannot be.

    The kernel is laid out for about `num_envs` environments. It stores `keep(record)`.
    """

    def __init__(self, player: Playable, num_envs: int, keep: Any = lambda record: record) -> None:
        self._player, self._blocks = player, BlockPlayer(ACCELERATOR, player, num_envs)
        blocks, predict = self._blocks, _predictor(player)
        if blocks.has_effects:
            raise UnsupportedError("a side effect, such as a callback or a write to a ref")

        def step(alive: Array, position: Any, draw: PyTree) -> tuple[PyTree, ...]:
            position = position._replace(alive=alive)
            after, record = blocks.advance(draw, position, predict(position))
            return after.alive, after._replace(alive=None), keep(record)

        def first_draw() -> PyTree:
            return jax.tree.map(lambda x: x[0], blocks.draws(jnp.zeros(2, jnp.uint32), 0))

        self._position, self._draw = (
            blocks.position._replace(alive=None),
            jax.eval_shape(first_draw),
        )
        unrolled = lanewise.unrolled(step, blocks.position.alive, self._position, self._draw)
        self._stepper = Stepper(unrolled, layout_for(unrolled, num_envs))

    def _small_actions(self) -> list[Any]:
        """The slots of actions that fit in a byte."""
        record, slots = self._stepper.step.result_shapes[2], self._stepper.step.results[2]
        if type(getattr(record, "distribution", None)) is not Categorical:
            return []
        return [slots[sum(x.size for x in jax.tree.leaves(record.observation))]]

    def play(
        self, positions: Any, seeds: Seeds, steps: int, *, can_end: bool, first_block: Any = 0
    ) -> tuple[Any, PyTree]:
        blocks = first_block + jnp.arange(-(-steps // self._player.block_steps))
        draws = reference.batch_draws(self._blocks.draws, seeds, blocks)
        alive, last, records = self._stepper.play(
            positions.alive,
            lanewise.scalars(positions._replace(alive=None), self._position),
            lanewise.scalars(draws, self._draw),
            steps,
            can_end=can_end,
            small=self._small_actions(),
        )
        return lanewise.assembled(last, self._position)._replace(alive=alive), records


def episodes(player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    start = jax.vmap(player.start)(seeds)
    return Rollout(player, len(seeds)).play(start, seeds, horizon, can_end=True)[1]


def segment(player: Playable, positions: Any, seeds: Seeds) -> tuple[Any, PyTree]:
    return Rollout(player, len(seeds)).play(positions, seeds, player.block_steps, can_end=False)


def episode_sums(
    player: Playable, seeds: Seeds, max_steps: Any, term: Callable[[Any], Array]
) -> Array:
    rollout, block_steps = Rollout(player, len(seeds), term), player.block_steps
    blocks = max(1, min(_MOST_BLOCKS_AT_ONCE, _MOST_STEPS_AT_ONCE // (len(seeds) * block_steps)))
    steps = blocks * block_steps

    def unfinished(carry: tuple[Array, Any, Array]) -> Array:
        block, positions, _ = carry
        return batching.in_any_member(positions.alive.any() & (block * block_steps < max_steps))

    def add_some(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        block, positions, sums = carry
        positions, terms = rollout.play(positions, seeds, steps, can_end=True, first_block=block)
        in_limit = (block * block_steps + jnp.arange(steps) < max_steps)[:, None]
        return block + blocks, positions, sums + jnp.where(in_limit, terms, 0).sum(0)

    start = jnp.int32(0), lax.stop_gradient(jax.vmap(player.start)(seeds)), jnp.zeros(len(seeds))
    return lax.while_loop(unfinished, add_some, start)[2]
