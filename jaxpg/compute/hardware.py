"""The device that work will run on, and the block sizes measured to suit it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil
from jax import lax

AxisName = str | tuple[str, ...] | None


class Tuning(NamedTuple):
    lanes: int  # environments stepped together
    tile: int  # samples differentiated together
    shallow_tile: int  # the same for the closed-form gradient
    unroll: int  # environment steps per loop iteration


# A CPU wants blocks that stay in cache. An accelerator wants few, large launches.
_CPU = Tuning(lanes=256, tile=2560, shallow_tile=2560, unroll=1)
_ACCELERATOR = Tuning(lanes=2**18, tile=2**20, shallow_tile=2**24, unroll=10)

# By the controller's name, which is empty in the second version of Linux's control groups.
_LIMIT_FILES = {
    "": "sys/fs/cgroup{}/memory.max",
    "memory": "sys/fs/cgroup/memory{}/memory.limit_in_bytes",
}


def device() -> Any:
    """The device that computations go to by default."""
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    return device().platform == "cpu"


def tuning() -> Tuning:
    return _CPU if on_cpu() else _ACCELERATOR


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control groups, and of all those that hold them."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            for folder in Path(group), *Path(group).parents:
                path = root / _LIMIT_FILES[controllers].format(folder)
                if path.exists() and (text := path.read_text().strip()).isdecimal():
                    yield int(text)


def memory_bytes() -> int:
    """The capacity of the default device. CPU devices all share the host's, or its container's."""
    own = (device().memory_stats() or {}).get("bytes_limit")
    return own or min([psutil.virtual_memory().total, *container_limits()])


def global_sum(tree: Any, axis_name: AxisName) -> Any:
    return lax.psum(tree, axis_name) if axis_name else tree


def global_max(array: jax.Array, axis_name: AxisName) -> jax.Array:
    return lax.pmax(array, axis_name) if axis_name else array


def even_split(total: int, most: int) -> tuple[int, int]:
    """The fewest equal parts of at most `most` that cover `total`, as (count, size)."""
    count = -(-total // max(most, 1))
    return count, -(-total // count)
