"""The native back end. Stage by stage, what it cannot compile is left to XLA."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends import reference
from jaxpg.backends.cpu import compiler, gradient, rollout, samples, sequences, serial
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.steps import Loop, stepped
from jaxpg.backends.interface import Backend, Mask, Workload
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.xla import batching
from jaxpg.models import Model
from jaxpg.sizes import repeated

_ENVS_AT_ONCE = 2048  # over the members of a population: enough for many cores, and bounded memory


def refusal(reason: str) -> ValueError:
    return ValueError(f'backend="native" cannot serve, as {reason}')


def _discounted_sums(machine: Machine, terms: Array, discount: Array) -> Array:
    if terms.ndim != 2 or discount.shape not in ((), terms.shape) or not terms.size:
        raise UnsupportedError(f"terms of shape {terms.shape} and discounts of {discount.shape}")

    def step(later: Array, _: Array, now: tuple[Array, Array | None]) -> Any:
        total = reference.accumulate(later, now[0], discount if now[1] is None else now[1])
        return total, total, True

    loop = Loop(jnp.zeros_like, step, lambda _: None)
    inputs = terms, discount if discount.ndim else None
    return stepped(machine, loop, terms[0], len(terms), inputs, reverse=True)[1]


def _map_steps(
    machine: Machine,
    function: Any,
    batch: PyTree,
    mask: Mask | None = None,
    *,
    sparse: bool = False,
) -> Array:
    return samples.mapped(machine, function, batch, mask)


def _run_update(update: Callable[[], Any], num_envs: int) -> Any:
    return batching.in_groups(update, _ENVS_AT_ONCE // num_envs)


_STAGES: dict[str, Callable[..., Any]] = {
    "episodes": rollout.episodes,
    "episode_sums": rollout.episode_sums,
    "segment": rollout.segment,
    "discounted_sums": _discounted_sums,
    "summed_gradient": gradient.summed_gradient,
    "map_steps": _map_steps,
    "map_sequences": sequences.map_sequences,
    "sequence_gradient": sequences.sequence_gradient,
    "scan": serial.scan,
}


def backend(machine: Machine, on_xla: Backend, *, insists: bool = False) -> Backend:
    """If it `insists`, a stage that cannot be compiled raises."""

    def stage(name: str, *args: Any, **keywords: Any) -> Any:
        try:
            return _STAGES[name](machine, *args, **keywords)
        except UnsupportedError as error:
            if insists:
                raise refusal(f"{name} has {error}") from None
        return getattr(on_xla, name)(*args, **keywords)

    stages: Any = {name: partial(stage, name) for name in _STAGES}
    return replace(on_xla, run_update=_run_update, **stages)


def unsupported_reasons(machine: Machine, workload: Workload) -> dict[str, str | None]:
    """For the rollout and each network's gradient: why it must stay on XLA, or None."""
    reasons: dict[str, str | None] = {}

    def attempt(name: str, stage: Callable[..., Any], *args: Any) -> None:
        try:
            stage(machine, *args)
            reasons[name] = None
        except UnsupportedError as error:
            reasons[name] = f"it has {error}"

    def outputs(model: Model, params: PyTree, memory: PyTree, observation: PyTree) -> Any:
        memory, *others = model.predict(params, memory, observation)
        leaves = jax.tree.leaves(others)
        floats = [x for x in leaves if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)]
        return memory, (sum(map(jnp.sum, floats), jnp.zeros(())), None)

    def of_network(machine: Machine, model: Model, params: PyTree, seen: PyTree) -> None:
        step = partial(outputs, model)
        if (memory := model.initial_memory()) is None:
            gradient.summed_gradient(machine, lambda p, x: step(p, None, x)[1], params, seen, None)
        else:
            memory = repeated(memory, workload.num_envs)
            sequences.sequence_gradient(machine, step, params, memory, seen, None)

    def try_them(params: PyTree, seeds: Array) -> None:
        player = workload.make_player(params)
        positions = jax.vmap(player.start)(seeds)
        if workload.whole_episodes:
            attempt("the rollout", rollout.episodes, player, seeds, player.block_steps)
        else:
            attempt("the rollout", rollout.segment, player, positions, seeds)
        seen = jax.tree.map(lambda x: x[None], positions.observation)
        for name, (model, params) in workload.make_networks().items():
            attempt(f"the {name}'s gradient", of_network, model, params, seen)

    with compiler.dry_run():
        seeds = jax.ShapeDtypeStruct((workload.num_envs, 2), jnp.uint32)
        jax.eval_shape(try_them, workload.params, seeds)
    return reasons
