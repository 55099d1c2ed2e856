"""NVIDIA cards that a program can be compiled for, on a machine that has none."""

from typing import NamedTuple

from jax.experimental import topologies
from jax.sharding import Mesh

from jaxpg import checks


class Card(NamedTuple):
    major: int  # of its compute capability
    minor: int
    cores: int  # streaming multiprocessors
    shared_kilobytes: int  # of one block
    gigabytes: int
    gigabytes_per_second: int
    cache_megabytes: int
    gigahertz: float


CARDS = {
    "A100": Card(8, 0, 108, 163, 80, 2039, 40, 1.41),
    "RTX 4090": Card(8, 9, 128, 99, 24, 1008, 72, 2.52),
    "H100": Card(9, 0, 132, 227, 80, 3350, 50, 1.98),
    "B200": Card(10, 0, 148, 227, 180, 8000, 126, 1.97),
    "RTX 5090": Card(12, 0, 170, 99, 32, 1792, 96, 2.41),
}


def _description(name: str, card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    shared, features = card.shared_kilobytes * 1024, "feature_extension: ACCELERATED_FEATURES"
    return f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            name: "NVIDIA {name}"
            cuda_compute_capability {{
                major: {card.major} minor: {card.minor} {features if card.major >= 9 else ""}
            }}
            core_count: {card.cores} fpus_per_core: 128 clock_rate_ghz: {card.gigahertz}
            device_memory_size: {card.gigabytes << 30} l2_cache_size: {card.cache_megabytes << 20}
            memory_bandwidth: {card.gigabytes_per_second * 10**9} device_address_bits: 64
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
            shared_memory_per_core: {shared + 1024}
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
            compile_time_toolkit_version: "13.0.0" cub_version: "3.1.2"
        }}
    """


def card(name: str, count: int = 1) -> Mesh:
    """A mesh of cards that are not there. An algorithm on it can be compiled, but not run.

    It needs the `cuda` extra, and `JAX_PLATFORMS=cpu` on a machine with no NVIDIA driver.

    Args:
        name: "A100", "RTX 4090", "H100", "B200" or "RTX 5090".
        count: How many of them.
    """
    name, count = checks.choice("card", name, CARDS), checks.count("count", count)
    try:
        topology = topologies.get_topology_desc(
            "", "cuda", target_config=_description(name, CARDS[name]), topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(
            "compiling for a card needs JAX's CUDA plugin: install jaxpg with its cuda extra"
        ) from error
    return Mesh(topology.devices, ("envs",))
