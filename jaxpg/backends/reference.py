"""Every stage as plain `vmap`, `scan` and `grad`. The other back ends are tested against this."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxpg.backends.interface import Backend, Mask, Objective, Playable, SequenceObjective, Step
from jaxpg.streams import Seeds


def step(player: Playable, position: Any, draw: PyTree, **faster: Any) -> tuple[Any, PyTree]:
    prediction = player.model.predict(player.params, position.memory, position.observation)
    return player.advance(draw, position, prediction, **faster)


def batch_draws(draws: Callable[..., PyTree], seeds: Seeds, blocks: Array) -> PyTree:
    """The randomness of these blocks of steps, as (time, env, ...) arrays."""
    of_batch = jax.vmap(draws, (0, None), out_axes=1)
    by_block = jax.vmap(of_batch, (None, 0))(seeds, blocks)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), by_block)


def _play(player: Playable, positions: Any, seeds: Seeds, steps: int) -> tuple[Any, PyTree]:
    blocks = jnp.arange(-(-steps // player.block_steps))
    randomness = jax.tree.map(lambda x: x[:steps], batch_draws(player.draws, seeds, blocks))
    return lax.stop_gradient(lax.scan(jax.vmap(partial(step, player)), positions, randomness))


def episodes(player: Playable, seeds: Seeds, horizon: int) -> PyTree:
    """The records of one episode per seed, as (horizon, env, ...) arrays."""
    return _play(player, jax.vmap(player.start)(seeds), seeds, horizon)[1]


def segment(player: Playable, positions: Any, seeds: Seeds) -> tuple[Any, PyTree]:
    """The positions after one block of steps, and its records."""
    return _play(player, positions, seeds, player.block_steps)


def episode_sums(
    player: Playable, seeds: Seeds, max_steps: Any, term: Callable[[Any], Array]
) -> Float[Array, " env"]:
    """The sum of `term(record)` over one episode per seed. `max_steps` may be traced, or huge."""

    def unfinished(carry: tuple[Array, Any, Array]) -> Array:
        time, positions, _ = carry
        return (time < max_steps) & positions.alive.any()

    def add_step(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        time, positions, sums = carry
        block, offset = jnp.divmod(time, player.block_steps)
        draw = jax.tree.map(lambda x: x[offset], batch_draws(player.draws, seeds, block[None]))
        positions, records = jax.vmap(partial(step, player))(positions, draw)
        return time + 1, positions, sums + jax.vmap(term)(records)

    start = jnp.int32(0), jax.vmap(player.start)(seeds), jnp.zeros(len(seeds))
    return lax.stop_gradient(lax.while_loop(unfinished, add_step, start)[2])


def accumulate(later: Array, term: Array, discount: Array) -> Array:
    return term + discount * later


def discounted_sums(terms: Float[Array, "time env"], discount: Array) -> Float[Array, "time env"]:
    """`y[t] = terms[t] + discount[t] * y[t + 1]`. The discount is one number, or one per step."""
    per_step = discount.ndim > 0

    def step(later: Array, now: Any) -> tuple[Array, Array]:
        total = accumulate(later, now[0], now[1] if per_step else discount)
        return total, total

    steps = terms, discount if per_step else None
    return lax.scan(step, jnp.zeros_like(terms[0]), steps, reverse=True)[1]


def _without_padding(samples: PyTree, mask: Mask) -> PyTree:
    """Padding may hold NaN, which a weight of zero would not cancel. A real step replaces it."""
    index = jnp.where(mask, jnp.arange(mask.size).reshape(mask.shape), mask.argmax())
    return jax.tree.map(lambda x: lax.collapse(jnp.asarray(x), 0, 2)[index], samples)


def zero_if_empty(sums: PyTree, mask: Mask | None) -> PyTree:
    """For a batch that has no real step to replace its padding."""
    return sums if mask is None else jax.tree.map(lambda x: jnp.where(mask.any(), x, 0), sums)


def summed_gradient(
    objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    """Over the steps inside `mask`: the sum of the objective's gradient, and of its extras."""
    if mask is None:
        mask = jnp.ones(jax.tree.leaves(samples)[0].shape[:2], bool)

    def sums(params: PyTree) -> tuple[Array, PyTree]:
        results = jax.vmap(jax.vmap(partial(objective, params)))(_without_padding(samples, mask))
        return jax.tree.map(lambda x: jnp.where(mask, x, 0).sum(), results)

    return zero_if_empty(jax.grad(sums, has_aux=True)(params), mask)


def map_steps(
    function: Callable[[PyTree], Array],
    samples: PyTree,
    mask: Mask | None = None,
    *,
    sparse: bool = False,
) -> Float[Array, "time env"]:
    """`function(sample)` at each step, and zero outside `mask`, which may be called `sparse`."""
    if mask is None:
        return jax.vmap(jax.vmap(function))(samples)
    return jnp.where(mask, map_steps(function, _without_padding(samples, mask)), 0.0)


def real_step(samples: PyTree, mask: Mask) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(jnp.asarray(x), 0, 2)[mask.argmax()], samples)


def step_if_inside(
    step: Step, stand_in: PyTree, memory: PyTree, sample: tuple[PyTree, Array]
) -> Any:
    """The sample comes with its entry of the mask. Padding keeps the memory, and gives zeros."""
    given, pick = sample[0], partial(jnp.where, sample[1])
    later, outputs = step(memory, jax.tree.map(pick, given, stand_in))
    return jax.tree.map(pick, later, memory), jax.tree.map(lambda x: pick(x, 0), outputs)


def skipping_padding(step: Step, samples: PyTree, mask: Mask) -> Step:
    return partial(step_if_inside, step, real_step(samples, mask))


def map_sequences(
    step: Step, memory: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    """Each environment's memory after its steps inside `mask`, and their outputs."""
    if mask is not None:
        step, samples = skipping_padding(step, samples, mask), (samples, mask)
    return lax.scan(jax.vmap(step), memory, samples)


def sequence_gradient(
    objective: SequenceObjective, params: PyTree, memory: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    """Like `summed_gradient`, back through time as far as `memory`."""

    def sums(params: PyTree) -> tuple[Array, PyTree]:
        _, results = map_sequences(partial(objective, params), memory, samples, mask)
        return jax.tree.map(jnp.sum, results)

    return zero_if_empty(jax.grad(sums, has_aux=True)(params), mask)


def scan(step: Callable[[Any, Any], Any], state: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan`, for a loop of small steps."""
    return lax.scan(step, state, inputs, length)


def run_update(update: Callable[[], Any], num_envs: int) -> Any:
    """`update()`. Its size is for laying out a population of them."""
    return update()


BACKEND = Backend(
    episodes,
    episode_sums,
    segment,
    discounted_sums,
    summed_gradient,
    map_steps,
    map_sequences,
    sequence_gradient,
    scan,
    run_update,
)
