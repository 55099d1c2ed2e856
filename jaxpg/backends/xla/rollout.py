"""Rollouts in cache-sized groups and blocks of steps, which stop once their episodes have ended."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxpg.backends.interface import Playable
from jaxpg.backends.lanes import program
from jaxpg.backends.xla import batching, restarts, rewritings, shallow
from jaxpg.backends.xla.in_words import InWords
from jaxpg.backends.xla.shallow import Shallow
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.models import Model, Prediction
from jaxpg.sizes import even_split
from jaxpg.streams import Seed, Seeds


def _predictor(tuning: Tuning, model: Model, params: PyTree) -> Callable[..., Prediction]:
    if shallow.unsupported_reason(model, params):
        return partial(rewritings.faster(tuning, model.predict), params)
    network = Shallow.pack(model, params)
    return lambda _, seen: network.prediction(
        model, network.outputs(tuning, shallow.features(model, seen)), shallow.mask_in(model, seen)
    )


class _AsTheyAre(NamedTuple):
    """A loop over steps, like `InWords`, that carries positions unchanged."""

    unroll: int

    def enter(self, positions: PyTree) -> PyTree:
        return positions

    def leave(self, positions: PyTree) -> PyTree:
        return positions

    def scan(self, step: Callable[..., Any], positions: PyTree, draws: PyTree, steps: int) -> Any:
        return lax.scan(step, positions, draws, steps, unroll=self.unroll)


class BlockPlayer:
    """A player with all that depends only on its draws taken out of the loop over steps."""

    def __init__(self, tuning: Tuning, player: Playable, num_envs: int, **faster: Any) -> None:
        self._player = player
        self._predict = _predictor(tuning, player.model, player.params)

        def example(seed: Seed) -> tuple[PyTree, Any, Prediction]:
            position, draw = player.start(seed), jax.tree.map(lambda x: x[0], player.draws(seed, 0))
            return draw, position, self._predict(position.memory, position.observation)

        inputs = jax.eval_shape(example, jax.ShapeDtypeStruct((2,), jnp.uint32))
        advance = partial(player.advance, **faster)
        split = program.split_at_first(rewritings.for_environments(tuning), advance, *inputs)
        self._early, self.advance, (self.position, self.record), self.has_effects = split
        in_words = InWords(self.position, self.record)
        is_quicker = not (tuning.on_cpu or self.has_effects) and in_words.pays(num_envs)
        self.loop = in_words if is_quicker else _AsTheyAre(tuning.unroll)

    def draws(self, seed: Seed, block: Any) -> PyTree:
        """What `advance` takes in place of the player's own draws."""
        draws = rewritings.with_fused_threefry(self._player.draws)(seed, block)
        return jax.vmap(rewritings.with_fused_threefry(self._early))(draws)

    def play(self, positions: Any, seeds: Seeds, block: Any) -> tuple[Any, PyTree]:
        """One block of steps for a batch of environments, whose positions have entered `loop`."""

        @jax.vmap
        def step(position: Any, draw: PyTree) -> tuple[Any, PyTree]:
            prediction = self._predict(position.memory, position.observation)
            return self.advance(draw, position, prediction)

        def step_if_any_is_alive(positions: Any, draws: PyTree) -> tuple[Any, PyTree]:
            any_alive = batching.in_any_member(positions.alive.any())
            padding = self.empty_records(len(seeds))
            return lax.cond(any_alive, step, lambda *_: (positions, padding), positions, draws)

        # Steps that only fill up the block are harmless, unless the environment has effects.
        body = step_if_any_is_alive if self.has_effects else step
        draws = jax.vmap(self.draws, (0, None), 1)(seeds, block)
        return self.loop.scan(body, positions, draws, self._player.block_steps)

    def empty_records(self, *batch: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), self.record)


def _write(buffer: Array, block: Array, *corner: Any) -> Array:
    corner = tuple(jnp.asarray(i, jnp.int32) for i in (*corner, *[0] * (buffer.ndim - len(corner))))
    return lax.dynamic_update_slice(buffer, block, corner, allow_negative_indices=False)


def _fold_episodes(
    tuning: Tuning,
    player: Playable,
    all_seeds: Seeds,
    max_steps: Any,
    initial: Callable[[BlockPlayer], Any],
    absorb: Callable[[Any, PyTree, Array, Array], Any],
) -> Any:
    """Fold `absorb(total, records, first_step, first_env)` over the blocks of whole episodes."""
    num_envs, block_steps = len(all_seeds), player.block_steps
    blocks = BlockPlayer(tuning, player, num_envs)
    # The last group may overlap the one before, and then repeats some episodes exactly.
    groups, width = even_split(num_envs, num_envs if blocks.has_effects else tuning.lanes)

    def play_group(group: Any, total: Any) -> Any:
        first = jnp.minimum(group * width, num_envs - width)
        seeds = lax.dynamic_slice_in_dim(all_seeds, first, width, allow_negative_indices=False)

        def unfinished(carry: tuple[Array, Any, Any]) -> Array:
            block, positions, _ = carry
            alive = blocks.loop.leave(positions).alive
            return batching.in_any_member(alive.any() & (block * block_steps < max_steps))

        def play_block(carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
            block, positions, total = carry
            positions, records = blocks.play(positions, seeds, block)
            return block + 1, positions, absorb(total, records, block * block_steps, first)

        carry = jnp.int32(0), blocks.loop.enter(jax.vmap(player.start)(seeds)), total
        return lax.while_loop(unfinished, play_block, carry)[2]

    def play_all() -> Any:
        return lax.fori_loop(0, groups, play_group, initial(blocks))

    return batching.in_groups(play_all, tuning.lanes // width, constant=True)


def episodes(tuning: Tuning, player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    def empty(blocks: BlockPlayer) -> PyTree:
        return blocks.empty_records(horizon + -horizon % player.block_steps, len(seeds))

    def record(buffers: PyTree, records: PyTree, time: Array, first: Array) -> PyTree:
        return jax.tree.map(lambda buffer, x: _write(buffer, x, time, first), buffers, records)

    padded = _fold_episodes(tuning, player, seeds, horizon, empty, record)
    return jax.tree.map(lambda x: x[:horizon], padded)


def episode_sums(
    tuning: Tuning, player: Playable, seeds: Seeds, max_steps: Any, term: Callable[[Any], Array]
) -> Array:
    def add(sums: Array, records: PyTree, time: Array, first: Array) -> Array:
        in_limit = (time + jnp.arange(player.block_steps) < max_steps)[:, None]
        added = jnp.where(in_limit, jax.vmap(jax.vmap(term))(records), 0).sum(0)
        before = jnp.where(time == 0, 0, lax.dynamic_slice_in_dim(sums, first, len(added)))
        return _write(sums, before + added, first)

    return _fold_episodes(tuning, player, seeds, max_steps, lambda _: jnp.zeros(len(seeds)), add)


def segment(tuning: Tuning, player: Playable, positions: Any, seeds: Seeds) -> tuple[Any, PyTree]:
    blocks = BlockPlayer(tuning, player, len(seeds), restart=partial(restarts.restart, tuning))

    def play() -> tuple[Any, PyTree]:
        last, records = blocks.play(blocks.loop.enter(positions), seeds, 0)
        return blocks.loop.leave(last), records

    return batching.in_groups(play, tuning.lanes // len(seeds), constant=True)
