"""The processors that code can be generated for."""

import platform
from functools import cache
from typing import NamedTuple

from llvmlite import binding


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    register_lanes: int  # 32-bit numbers in a vector register
    accumulators: int  # registers that a product's inner loop may fill with sums
    widest_tile: int  # in registers


AVX2 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", "", 8, 12, 2)
NEON = Machine("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 16, 4)


@cache
def host() -> Machine | None:
    """This one, if it is of a kind on which the kernels are tested."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    has = binding.get_host_cpu_features()
    if all(has.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        return Machine(AVX2.triple, binding.get_host_cpu_name(), has.flatten(), 16, 16, 4)
    return AVX2 if all(has.get(name) for name in ("avx2", "fma", "bmi2")) else None
