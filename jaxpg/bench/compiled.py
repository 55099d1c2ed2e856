"""Reads an update's launches and memory off the compiled program, without running it."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.backends import devices
from jaxpg.envs.resolve import as_task
from jaxpg.rollout import blocks_of

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_LAUNCH = re.compile(r" (fusion|custom-call|copy|sort|all-reduce|all-gather)(-start)?\(")
_compiled_for: list[str] = []


class Cost(NamedTuple):
    """Of one update, on one device.

    Args:
        launches: Of kernels, if every episode lasts to the horizon.
        temporary_bytes: The memory that it needs, beyond the old and the new state.
    """

    launches: int
    temporary_bytes: int


def count_launches(text: str, open_loop_turns: int) -> int:
    """In a compiled program. Of branches the costliest counts, and a loop's own test does not."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def of_line(line: str) -> int:
        called = [name for name in re.findall(r"%([\w.-]+)", line) if name in bodies]
        if loop := re.search(r" while\(.*body=%([\w.-]+)", line):
            turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            return of_body(loop[1]) * (int(turns[1]) if turns else open_loop_turns)
        if re.search(r" (conditional|call)\(", line):
            return max(map(of_body, called))
        return bool(_LAUNCH.search(line))

    def of_body(name: str) -> int:
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body(next(name for is_entry, name, _ in found if is_entry))


def cost(algo: Algorithm) -> Cost:
    """Compile `algo.step` for its mesh, such as a `card`, or else for the default device.

    Args:
        algo: From `reinforce`, `a2c` or `ppo`.
    """
    mesh = algo.options.mesh
    if algo.backend.name == "fused":
        _compiled_for.append(kind := devices.name(devices.target(mesh)))
        if kind != _compiled_for[0]:  # it would fail, or silently keep to the first architecture
            raise ValueError(
                f"JAX compiles kernels for one kind of card in a process, here {_compiled_for[0]}"
            )
    everywhere = mesh and NamedSharding(mesh, PartitionSpec())
    state = jax.eval_shape(algo.init, jax.ShapeDtypeStruct((2,), jnp.uint32))
    state = jax.tree.map(lambda x: x.update(sharding=everywhere), state)
    # XLA would ask the card how much memory the faster sort needs.
    options = {"xla_gpu_enable_cub_radix_sort": False}
    compiled = jax.jit(algo.step).lower(state).compile(options)
    turns = 1
    if algo.name == "reinforce":
        turns, _ = blocks_of(as_task(algo.env, algo.env_params).horizon(algo.options.horizon))
    memory = compiled.memory_analysis()
    assert memory is not None
    return Cost(count_launches(compiled.as_text() or "", turns), memory.temp_size_in_bytes)
