"""Many steps of a batch of environments in one launch. Each stays in registers throughout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, PyTree

from jaxpg.backends.gpu import code
from jaxpg.backends.gpu.launch import Kernel
from jaxpg.backends.gpu.tiles import THREADS, Layout, Tile, padded
from jaxpg.backends.lanes.lanewise import Lanewise
from jaxpg.backends.lanes.program import Slot
from jaxpg.backends.lanes.words import as_words, from_words

_STEPS_BETWEEN_CHECKS = 20  # of whether a block's episodes have all ended
SMALL_BATCH = 4096


def layout_for(step: Lanewise, num_envs: int) -> Layout:
    """A small batch leaves most of the GPU idle, so several threads share each environment.

    A large one is bound by instruction count. If registers allow, each weight that a thread reads
    then serves two environments.
    """
    networks = step.weights.values()
    depth = max(map(len, networks), default=1) - 1
    if depth and num_envs <= SMALL_BATCH:
        split = 8 if depth == 1 else 4
        return Layout(THREADS // split, split)
    registers = len(step.program.inputs) + sum(4 * x[-1].shape[1] for x in networks)
    return Layout(THREADS * (2 if depth == 1 and registers <= 24 else 1))


class Stepper:
    """Repeats `step(alive, position, draw) -> (alive, position, record)`."""

    def __init__(self, step: Lanewise, layout: Layout) -> None:
        self.step, self._layout = step, layout
        self._code, self._words, self._on_chip = code.prepare(step, layout)
        # What follows from `alive` alone, such as a mask, is left to XLA, which need not store it.
        varying = step.program.downstream(step.program.inputs[1:])
        self._stored = [slot for slot in dict.fromkeys(step.results[2]) if slot in varying]
        needed = step.program.needed(step.program.outputs)
        self._used = set(step.program.outputs).union(*(x.inputs for x in needed))

    def play(
        self,
        alive: Bool[Array, " env"],
        position: list[Array],
        draws: list[Array],
        steps: int,
        *,
        can_end: bool,
        small: Sequence[Slot] = (),
    ) -> tuple[Array, list[Array], PyTree]:
        """The last `alive` and position, and the records. Positions and draws are `scalars`.

        If episodes `can_end`, records must then be zeros. Those that are `small` fit in a byte.
        """
        step, num_envs = self.step, len(alive)
        drawn = {k: x for k, x in zip(step.arguments[2], draws, strict=True) if k in self._used}
        dtypes = {slot: step.dtypes[slot] for slot in self._stored}
        dtypes = {k: jnp.int8 if k in small or x == jnp.bool_ else x for k, x in dtypes.items()}
        # Rows of one array each, which XLA computes in one launch.
        rows = [alive, *position], [draw[:steps] for draw in drawn.values()]
        operands = [jnp.vstack(list(map(as_words, some))) for some in rows if some]
        operands = [padded(x, self._layout.rows) for x in operands]
        kernel = self._kernel(operands[0].shape[1], steps, list(drawn), dtypes, can_end)
        found = [x[..., :num_envs] for x in kernel(self._words, *lax.stop_gradient(operands))]

        length, *last = found[: 2 + len(position)]
        times = jnp.arange(steps)[:, None]
        was_alive = times < length if can_end else jnp.broadcast_to(alive, (steps, num_envs))
        stored = zip(dtypes, found[2 + len(position) :], strict=True)
        given = {slot: x.astype(step.dtypes[slot]) for slot, x in stored}
        return last[0] != 0, last[1:], step.on_arrays(2, given | {step.arguments[0][0]: was_alive})

    def _kernel(
        self, num_envs: int, steps: int, drawn: list[Slot], stored: dict[Slot, Any], can_end: bool
    ) -> Kernel:
        lanes, dtypes, (rows, split) = self._code, self.step.dtypes, self._layout
        carried, after = (x[0] + x[1] for x in (self.step.arguments, self.step.results))
        tile = Tile(rows, 4 * split, split)

        def body(block: Array, operands: Any, results: Any, on_chip: Any) -> None:
            words_ref, start_ref, *draws_ref = operands
            mine, record_refs = pl.ds(block * rows, rows), results[1 + len(carried) :]
            run = lanes.start(words_ref, on_chip)

            def load_draws(time: Any) -> list[Array]:
                time = jnp.minimum(time, steps - 1)
                return [
                    tile.load_rows(draws_ref[0].at[i * steps + time, mine])
                    for i in range(len(drawn))
                ]

            def store(time: Array, record: Sequence[Any]) -> None:
                for ref, value in zip(record_refs, record, strict=True):
                    tile.store_rows(ref.at[time, mine], value)

            def play_step(time: Array, carry: Any) -> Any:
                length, position, draws = carry
                next_draws = load_draws(time + 1)  # early, so that the wait for memory is hidden
                given = dict(zip(carried, position, strict=True))
                given |= {k: from_words(x, dtypes[k]) for k, x in zip(drawn, draws, strict=True)}
                found = run([*after, *stored], given)
                store(time, found[len(after) :])
                length += position[0].astype(jnp.int32)
                return length, list(map(tile.as_rows, found[: len(after)])), next_draws

            def unfinished(state: Any) -> Array:
                time, (_, position, _) = state
                return (time < steps) & (tile.any(position[0]) > 0)

            def play_some(state: Any) -> Any:
                end = jnp.minimum(state[0] + _STEPS_BETWEEN_CHECKS, steps)
                return end, lax.fori_loop(state[0], end, play_step, state[1])

            position = [
                from_words(tile.load_rows(start_ref.at[i, mine]), dtypes[slot])
                for i, slot in enumerate(carried)
            ]
            carry = tile.as_rows(jnp.int32(0)), position, load_draws(0)
            if can_end:
                end, carry = lax.while_loop(unfinished, play_some, (jnp.int32(0), carry))
                zeros = [jnp.zeros((), dtypes[slot]) for slot in stored]
                lax.fori_loop(end, steps, lambda time, _: store(time, zeros), None)
            else:
                carry = lax.fori_loop(0, steps, play_step, carry)
            for ref, value in zip(results, (carry[0], *carry[1]), strict=False):
                tile.store_rows(ref.at[mine], value)

        last = [jnp.int32] + [jnp.int32 if dtypes[k] == jnp.bool_ else dtypes[k] for k in carried]
        results = [jax.ShapeDtypeStruct((num_envs,), dtype) for dtype in last]
        results += [jax.ShapeDtypeStruct((steps, num_envs), dtype) for dtype in stored.values()]
        # A thread that has an environment to itself writes its records over the draws it has used.
        floats = [i for i, x in enumerate(results) if x.ndim == 2 and x.dtype == jnp.float32]
        reused = {floats[0]: 2} if floats and split == len(drawn) == 1 else {}
        return Kernel("rollout", body, num_envs // rows, results, [self._on_chip], reused)
