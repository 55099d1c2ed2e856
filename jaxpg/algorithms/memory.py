"""Estimates the memory that a call needs, and refuses at once what the device cannot hold."""

import math
from typing import Any

import jax
from jaxtyping import PyTree

from jaxpg.algorithms.agent import Agent
from jaxpg.compute import hardware, program

# The old and the new weights and Adam's two moments, and the gradient.
_COPIES_OF_WEIGHTS = 7


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _layer_bytes(network: Any, params: PyTree, observation: PyTree) -> list[int]:
    """For one observation, the output of each dense or convolutional layer."""
    traced = program.trace(network.apply, params, observation)
    return [
        size_in_bytes(step.equation.outvars[0].aval)
        for step in traced.operations
        if step.equation.primitive.name in ("dot_general", "conv_general_dilated")
    ]


def _refuse_beyond_capacity(needs: dict[str, int]) -> None:
    """`needs` has bytes by the settings that cause them. The largest is named."""
    if (total := sum(needs.values())) > (capacity := hardware.memory_bytes()):
        raise ValueError(
            f"{max(needs, key=needs.__getitem__)} needs about {total / 1e9:,.1f} GB of memory, but "
            f"there are only {capacity / 1e9:.1f} GB: choose smaller sizes"
        )


def check_results(name: str, count: int, numbers_each: int) -> None:
    _refuse_beyond_capacity({f"{name}={count}": 4 * count * numbers_each})


def check_update(agent: Agent, steps: int) -> int:
    """Raise unless an update fits. Returns about the bytes that grow with its environments."""
    options, (observation, state) = agent.options, agent.task.shapes
    epochs, minibatches = getattr(options, "epochs", 0), getattr(options, "minibatches", 1)
    length = "rollout_steps" if agent.runs_on else "horizon"
    batch = f"num_envs={options.num_envs} with {length}={steps}"

    per_step = size_in_bytes(observation) + 4 * agent.task.action_size + 20
    if agent.runs_on:  # the next observation, and a reset drawn ahead, at every step
        per_step += 2 * size_in_bytes(observation) + size_in_bytes(state)
    needs = {batch: steps * agent.local_envs * per_step}
    needs[f"epochs={epochs}"] = 4 * epochs * steps * agent.local_envs
    per_env = steps * per_step

    # Whole episodes are played a group at a time, and gradients are taken a tile at a time.
    tuning, hidden = hardware.tuning(), f"hidden={options.hidden}"
    playing = agent.local_envs if agent.runs_on else min(agent.local_envs, tuning.lanes)
    tile = min(steps * agent.local_envs // minibatches, tuning.tile)
    widest, all_layers = 0, 0
    for role, network, params in (
        ("policy", agent.policy, agent.param_shapes),
        ("critic", agent.critic, agent.critic_shapes),
    ):
        if network is not None:
            name = hidden if getattr(options, role) is None else f"your {role}"
            needs[name] = needs.get(name, 0) + _COPIES_OF_WEIGHTS * size_in_bytes(params)
            layers = _layer_bytes(network, params, observation)
            if sum(layers) > all_layers:
                widest, all_layers, largest = sum(sorted(layers)[-2:]), sum(layers), name
    if all_layers:
        activations = max(playing * widest, 2 * tile * all_layers)
        needs[f"num_envs={options.num_envs} with {largest}"] = activations
        per_env += widest if agent.runs_on else 0

    sharing = 1  # CPU devices all use their host's memory
    if hardware.on_cpu() and options.mesh is not None:
        sharing = max(agent.devices // jax.process_count(), 1)
    _refuse_beyond_capacity({cause: sharing * size for cause, size in needs.items()})
    if steps * options.num_envs >= 2**31:
        raise ValueError(f"{batch} makes 2**31 or more steps per update: lower one of them")
    return options.num_envs * per_env
