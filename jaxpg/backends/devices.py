"""The device that work will run on, and what it can hold."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

# With fewer environments each than this, more accelerators cost more than they save.
LEAST_ENVS_PER_DEVICE = 4096

# By the controller's name, which is empty in the second version of Linux's control groups.
_MEMORY_FILES = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}
_CPU_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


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


def is_present(device: Any) -> bool:
    """Otherwise it is only compiled for."""
    try:
        device.memory_stats()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def name(device: Any) -> str:
    return device.device_kind


def local() -> list[Any]:
    """This process's devices of the default kind."""
    return jax.local_devices(backend=target().platform)


def worth_splitting_over(devices: Sequence[Any]) -> int:
    """The most of these devices to split a batch over. One CPU device already uses every core."""
    return 1 if is_cpu(devices[0]) else len(devices)


def batch_sizes_to_try(device: Any) -> tuple[int, ...]:
    """From too few environments to keep it busy, to more than it needs."""
    return (16, 64, 256, 1024, 4096) if is_cpu(device) else (256, 4096, 16_384, 65_536, 262_144)


def members_to_keep_busy(device: Any, steps: int) -> int:
    """How many runs of so many steps to train at once. An accelerator can use all that fit."""
    cores = usable_cores()
    return max(cores * 2**24 // steps, cores) if is_cpu(device) else sys.maxsize


def sharing_one_memory(devices: Sequence[Any]) -> int:
    """How many of these devices, all on one host, draw on the same `memory_bytes`."""
    return max(sum(map(is_cpu, devices)), 1)


def _group_limits(files: dict[str, list[str]], root: Path) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control groups and all that hold them."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in files.keys() & controllers.split(","):
            for folder in Path(group), *Path(group).parents:
                place = root / f"sys/fs/cgroup/{controllers}{folder}"
                paths = [place / name for name in files[controller]]
                words = [word for x in paths if x.exists() for word in x.read_text().split()]
                if words and all(map(str.isdecimal, words)):
                    yield list(map(int, words))


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes of memory."""
    return (limit for (limit,) in _group_limits(_MEMORY_FILES, root))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or as many as its container's quota pays for."""
    quotas = (max(round(quota / period), 1) for quota, period in _group_limits(_CPU_FILES, root))
    return min([len(os.sched_getaffinity(0)), *quotas])


def host_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *container_limits()])


def memory_bytes(device: Any) -> int:
    """A device's own capacity, or else the host's or its container's."""
    if not is_present(device):
        return sys.maxsize
    own = (device.memory_stats() or {}).get("bytes_limit")
    return own or host_memory_bytes()
