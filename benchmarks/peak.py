"""The headline rates as shares of what this machine's arithmetic allows."""

import jax
import numpy as np

from benchmarks.harness import Report, race
from benchmarks.two_rates import ppo_rate, reinforce_rate

_INPUTS, _HIDDEN, _WIDTH = 4, 128, 64


def _layers(outputs: int) -> int:
    return _WIDTH * (_INPUTS + _WIDTH + outputs)


# Multiply-adds per step. The physics, the sampling and the activations are left out.
# REINFORCE computes the hidden layer and two logits to act. Its gradient computes the gates again,
# and adds each input and the bias into one sum per unit.
_SHALLOW = _HIDDEN * ((_INPUTS + 2) + _INPUTS + (_INPUTS + 1))
# Otherwise a gradient is one pass forwards and two backwards, less one through the first layer.
_DEEP = 4 * _layers(2) - _INPUTS * _WIDTH
_PPO = (1 + 4 * 3) * (_layers(2) + _layers(1)) - 4 * 2 * _INPUTS * _WIDTH


def main() -> None:
    report = Report(__doc__)
    report.start()
    on_cpu = jax.default_backend() == "cpu"
    size, envs = (2048, 256) if on_cpu else (8192, 262_144)
    matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32))
    # A large product in true float32 is the nearest that a program comes to the peak.
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    peak = size**3 / race({"peak": lambda: product(matrix)}, rounds=9)["peak"]["seconds"]
    measured = {
        "REINFORCE, 128": (_SHALLOW, reinforce_rate(envs, "128")),
        "REINFORCE, 64x64": (_DEEP, reinforce_rate(envs, "64x64")),
        "PPO's defaults": (_PPO, ppo_rate(envs)),
    }
    rows = [
        {
            "training": name,
            "multiply-adds per step": work,
            "limit M steps/s": peak / work / 1e6,
            "jaxpg M steps/s": rate / 1e6,
            "share %": 100 * rate * work / peak,
        }
        for name, (work, rate) in measured.items()
    ]
    report.table(f"Shares of a peak of {peak / 1e9:.0f} G multiply-adds per second", rows)


if __name__ == "__main__":
    main()
