"""Estimates the memory that a call needs, and refuses at once what the device cannot hold."""

from collections import Counter

import jax

from jaxpg.algorithms.networks import Learner
from jaxpg.algorithms.parts import Parts
from jaxpg.backends import devices
from jaxpg.backends.lanes import program
from jaxpg.backends.lanes.operations import Kind
from jaxpg.sizes import size_in_bytes

# The old and the new weights and Adam's two moments, and the gradient.
_COPIES_OF_WEIGHTS = 7
_COPIES_OF_STATE = 3  # an environment's: before an update, during it and after it
_MOST_DRAWN_AHEAD = 16_000  # bytes of a reset. A costlier one is computed when it is needed


def _refuse_beyond_capacity(parts: Parts, needs: dict[str, int]) -> None:
    """`needs` has bytes by the settings that cause them. The largest is named."""
    capacity = devices.memory_bytes(devices.target(parts.sharding.mesh))
    if (total := sum(needs.values())) > capacity:
        raise ValueError(
            f"{max(needs, key=needs.__getitem__)} needs about {total / 1e9:,.1f} GB of memory, but "
            f"there are only {capacity / 1e9:.1f} GB: choose smaller sizes"
        )


def check_results(parts: Parts, name: str, count: int, numbers_each: int) -> None:
    _refuse_beyond_capacity(parts, {f"{name}={count}": 4 * count * numbers_each})


def _bytes_per_step(parts: Parts) -> int:
    task = parts.task
    observation = size_in_bytes(task.observation_shape)
    # Segments also hold the next observation, and a reset drawn ahead, at every step.
    restarts = 2 * observation + min(size_in_bytes(task.state_shape), _MOST_DRAWN_AHEAD)
    return observation + 4 * task.action_size + 20 + restarts * parts.episodes_span_updates


def _layer_bytes(parts: Parts, learner: Learner) -> list[int]:
    """For one observation, the output of each dense or convolutional layer."""
    memory = jax.eval_shape(learner.model.initial_memory)
    traced = program.trace(
        learner.model.predict, learner.shapes, memory, parts.task.observation_shape
    )
    operations = (instruction.operation for instruction in traced.instructions)
    return [size_in_bytes(x.results) for x in operations if x.kind is Kind.PRODUCT]


def _network_needs(parts: Parts, steps: int, samples: int) -> tuple[Counter[str], int]:
    """The bytes of weights and activations by cause, and of the activations of one step."""
    options, backend, playing = parts.options, parts.backend, parts.sharding.local_envs
    needs: Counter[str] = Counter()
    layers: dict[str, list[int]] = {}
    for role, learner in ("policy", parts.policy), ("critic", parts.critic):
        if learner is not None:
            cause = f"hidden={options.hidden}" if getattr(options, role) is None else f"your {role}"
            needs[cause] += _COPIES_OF_WEIGHTS * size_in_bytes(learner.shapes)
            layers[cause] = max(layers.get(cause, []), _layer_bytes(parts, learner), key=sum)
    largest = max(layers, key=lambda cause: sum(layers[cause]))
    one_step = sum(sorted(layers[largest])[-2:])
    if not parts.episodes_span_updates:
        playing = min(playing, backend.envs_at_once)
    at_once = (
        steps * backend.sequences_at_once(steps) if parts.has_memory else backend.samples_at_once
    )
    learning = 2 * min(samples, at_once) * sum(layers[largest])
    needs[f"num_envs={options.num_envs} with {largest}"] = max(playing * one_step, learning)
    return needs, one_step


def check_update(parts: Parts, steps: int) -> int:
    """Raise unless an update fits. Returns about the bytes that grow with its environments."""
    options, mesh, samples = parts.options, parts.sharding.mesh, steps * parts.sharding.local_envs
    epochs, minibatches = getattr(options, "epochs", 0), getattr(options, "minibatches", 1)
    length = "rollout_steps" if parts.episodes_span_updates else "horizon"
    batch = f"num_envs={options.num_envs} with {length}={steps}"

    needs, activations = _network_needs(parts, steps, samples // minibatches)
    per_env = steps * _bytes_per_step(parts)
    if parts.episodes_span_updates:
        per_env += _COPIES_OF_STATE * size_in_bytes(parts.task.state_shape)
    needs[batch] = parts.sharding.local_envs * per_env
    needs[f"epochs={epochs}"] = 4 * epochs * samples
    sharing = devices.sharing_one_memory(mesh.local_devices) if mesh else 1
    _refuse_beyond_capacity(parts, {cause: sharing * size for cause, size in needs.items()})
    if steps * options.num_envs >= 2**31:
        raise ValueError(f"{batch} makes 2**31 or more steps per update: lower one of them")
    return options.num_envs * (per_env + activations * parts.episodes_span_updates)
