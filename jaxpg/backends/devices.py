"""The device that work will run on, and what it can hold."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

# With fewer environments each than this, more devices cost more than they save.
LEAST_ENVS_PER_CPU = 32
_LEAST_ENVS_PER_ACCELERATOR = 4096

# By the controller's name, which is empty in the second version of Linux's control groups.
_LIMIT_FILES = {
    "": "sys/fs/cgroup{}/memory.max",
    "memory": "sys/fs/cgroup/memory{}/memory.limit_in_bytes",
}


def target(mesh: Mesh | None = None) -> Any:
    """One of the mesh's devices, or else the one that computations go to by default."""
    if mesh is not None:
        return (mesh.local_devices or mesh.devices.flat)[0]
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def usable_cores() -> int:
    return 2


def local() -> list[Any]:
    """This process's devices of the default kind."""
    return jax.local_devices(backend=target().platform)


def worth_using(devices: Sequence[Any], cores: int) -> tuple[int, int]:
    """The most of these devices that can work at once, and the least environments for each."""
    if is_cpu(devices[0]):
        return min(len(devices), cores), LEAST_ENVS_PER_CPU
    return len(devices), _LEAST_ENVS_PER_ACCELERATOR


def sharing_one_memory(devices: Sequence[Any]) -> int:
    """How many of these devices, all on one host, draw on the same `memory_bytes`."""
    return max(sum(map(is_cpu, devices)), 1)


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


def memory_bytes(device: Any) -> int:
    """A device's own capacity, or else the host's or its container's."""
    try:
        own = (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # it is only compiled for, and will run elsewhere
        return sys.maxsize
    return own or min([psutil.virtual_memory().total, *container_limits()])
