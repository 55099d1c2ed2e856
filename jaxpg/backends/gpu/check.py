"""A small trial of the kernels against the reference, on the card that is to run them."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, SingleDeviceSharding
from jaxtyping import Array, PyTree

from jaxpg import streams
from jaxpg.backends import devices, reference
from jaxpg.backends.gpu import returns, rollout, stages, steps
from jaxpg.backends.gpu.tiles import THREADS
from jaxpg.backends.interface import Backend, ModelObjective, Workload
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.program import Opened

# Over more steps, a chaotic environment would magnify rounding into disagreement.
_STEPS, _TOLERANCE = 3, 1e-3
_ENVS = 2 * THREADS + 5  # more than any block plays
_verdicts: dict[Any, str | None] = {}

Trial = Callable[[Workload, Backend], PyTree]


def _made_up(tree: PyTree, low: float = -1.0, high: float = 1.0) -> PyTree:
    """Values for these shapes, the same every time."""
    rng = np.random.default_rng(0)

    def leaf(like: Any) -> np.ndarray:
        is_real = jnp.issubdtype(like.dtype, jnp.floating)
        values = rng.uniform(low, high, like.shape) if is_real else np.ones(like.shape)
        return (values / np.sqrt(like.shape[0] if like.ndim == 2 else 1)).astype(like.dtype)

    return jax.tree.map(leaf, tree)


def _unknown(tree: PyTree) -> PyTree:
    """Made-up values that the compiler must treat as it will the real ones."""
    return lax.optimization_barrier(_made_up(tree))


def _rollout(workload: Workload, backend: Backend) -> PyTree:
    player = workload.make_player(_unknown(workload.params), block_steps=_STEPS)
    seeds = streams.seeds(jnp.ones(2, jnp.uint32), 0, _ENVS)
    start = jax.vmap(player.start)(seeds)
    if backend is reference.BACKEND:
        last, records = reference.segment(player, start, seeds)
    else:
        kernel = rollout.Rollout(player, workload.num_envs)  # laid out as for the real batch
        last, records = kernel.play(start, seeds, _STEPS, can_end=workload.whole_episodes)
    # Logits may differ by a constant.
    log_probs = jax.vmap(jax.vmap(lambda x: x.distribution.log_prob(x.action)))(records)
    return records.replace(distribution=log_probs), None if workload.whole_episodes else last


def _gradient(workload: Workload, backend: Backend) -> PyTree:
    player = workload.make_player(params := _unknown(workload.params))
    start = jax.eval_shape(jax.vmap(player.start), jnp.zeros((_ENVS, 2), jnp.uint32))
    seen = jax.tree.map(lambda x: x[None], _unknown(start.observation))
    played: Any = jax.vmap(jax.vmap(partial(player.model.predict, params, None)))(seen).distribution
    action = jnp.roll(played.mode(), 1, 1)

    def of_step(prediction: Any, action: Array) -> tuple[Array, None]:
        return prediction.distribution.log_prob(action), None

    objective, mask = ModelObjective(player.model, of_step, played), np.ones((1, _ENVS), bool)
    return backend.summed_gradient(objective, params, (seen, action), jnp.asarray(mask))


def _returns_and_results(workload: Workload, backend: Backend) -> PyTree:
    num_envs = returns.NARROW_BATCH if workload.num_envs <= returns.NARROW_BATCH else _ENVS
    terms = _unknown(jax.ShapeDtypeStruct((_STEPS, num_envs), jnp.float32))
    sums = backend.discounted_sums(terms, terms[0, 0] if workload.whole_episodes else terms)
    return backend.run_update(lambda: (sums, sums[0, :9], jnp.int32(-1)), workload.num_envs)


def _agree(found: Any, wanted: Any) -> bool:
    found, wanted = (np.asarray(x, np.float64) for x in (found, wanted))
    scale = abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
    return np.allclose(found, wanted, 0, _TOLERANCE * scale, equal_nan=True)


def _lowered(device: Any, opened: Opened) -> tuple[Any, list[Any]]:
    """A program and its arguments. Under `jit` or `vmap`, those stand in for traced physics."""
    values = [_made_up(jax.typeof(tracer), 0.5, 1.0) for tracer in opened.tracers]
    arguments = jax.device_put(values, device)
    jitted = jax.jit(opened.function, out_shardings=SingleDeviceSharding(device))
    return jitted.lower(*arguments), arguments


def _results(lowered: Any, arguments: list[Any]) -> list[Any]:
    return jax.device_get(lowered.compile({"xla_gpu_autotune_level": 0})(*arguments))


def _disagreement(
    device: Any, fused: Backend, workload: Workload, trials: dict[str, Trial], pool: Executor
) -> str | None:
    """The pool's threads compile side by side, and are outside any mesh or transformation."""

    def lowered(thunk: Callable[[], PyTree]) -> tuple[Any, list[Any]]:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return pool.submit(_lowered, device, program.opened(thunk)).result()

    plain = lowered(lambda: [trial(workload, reference.BACKEND) for trial in trials.values()])
    key = device, workload.num_envs <= steps.SMALL_BATCH, hash(plain[0].as_text())
    if key not in _verdicts:
        expected = pool.submit(_results, *plain)
        found = {
            name: pool.submit(_results, *lowered(partial(trial, workload, fused)))
            for name, trial in trials.items()
        }
        remaining = iter(expected.result())
        agreed = {name: list(map(_agree, x.result(), remaining)) for name, x in found.items()}
        wrong = [name for name, leaves in agreed.items() if not all(leaves)]
        _verdicts[key] = f"{wrong[0]} differs from the reference's" if wrong else None
    return _verdicts[key]


def failure(
    device: Any, fused: Backend, workload: Workload, reasons: dict[str, str | None]
) -> str | None:
    """Why the kernels are not to be trusted, or None. A workload is tried once per process."""
    if not devices.is_present(device):
        return 'the card is not there to run it (backend="fused" compiles them unchecked)'
    trials: dict[str, Trial] = {stages.ROLLOUT: _rollout, stages.GRADIENT: _gradient}
    trials = {name: trial for name, trial in trials.items() if not reasons[name]}
    trials["the return"] = _returns_and_results
    try:
        with ThreadPoolExecutor() as pool, jax.default_matmul_precision("highest"):
            return _disagreement(device, fused, workload, trials, pool)
    except Exception as error:  # whatever goes wrong here, XLA can still serve
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
