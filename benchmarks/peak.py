"""The headline rate as a share of what this machine's arithmetic allows."""

import jax
import numpy as np

from benchmarks.harness import Report, race
from benchmarks.workloads import Workload

_INPUTS, _HIDDEN = 4, 128
# Per step. The rollout computes the hidden layer and one logit difference. The gradient computes
# the gates again, and adds each input and the bias into one sum per unit. The physics, the
# sampling and the random numbers, about 300 more operations, are left out.
MULTIPLY_ADDS = _HIDDEN * ((_INPUTS + 1) + _INPUTS + (_INPUTS + 1))


def main() -> None:
    report = Report(__doc__)
    report.start()
    on_cpu = jax.default_backend() == "cpu"
    size, workload = (2048, Workload(256, updates=8)) if on_cpu else (8192, Workload(262_144))
    matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32))
    # A large product in true float32 is the nearest that a program comes to the peak.
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    peak = size**3 / race({"peak": lambda: product(matrix)}, rounds=9)["peak"]["seconds"]
    rate = workload.measure({"jaxpg": workload.jaxpg()})["jaxpg"]["rate"]
    row = {
        "multiply-adds per step": MULTIPLY_ADDS,
        "peak G multiply-adds/s": peak / 1e9,
        "limit M steps/s": peak / MULTIPLY_ADDS / 1e6,
        "jaxpg M steps/s": rate / 1e6,
        "share %": 100 * rate * MULTIPLY_ADDS / peak,
    }
    report.table("Share of the arithmetic peak", [row])


if __name__ == "__main__":
    main()
