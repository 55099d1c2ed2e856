"""The headline rates as shares of what this machine's arithmetic allows."""

import jax
import numpy as np

from benchmarks.harness import Report
from benchmarks.two_rates import ppo_rate, reinforce_rate
from jaxpg import backends
from jaxpg.bench.timing import race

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


def _product_rate(size: int) -> float:
    matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32))
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    return size**3 / race({"peak": lambda: product(matrix)}, rounds=9)["peak"]["seconds"]


def _register_rate(chains: int = 4, links: int = 250, samples: int = 2**22) -> float:
    """A kernel of nothing but independent multiply-adds, on numbers that stay in registers."""

    def function(x: jax.Array) -> jax.Array:
        totals = [x + chain for chain in range(chains)]
        for _ in range(links):
            totals = [total * x + x for total in totals]
        return sum(totals)

    kernel = jax.jit(lambda x: backends.resolve("auto").map_steps(function, x))
    batch = jax.numpy.full((1, samples), 0.5)
    seconds = race({"peak": lambda: kernel(batch)}, rounds=9)["peak"]["seconds"]
    return chains * links * samples / seconds


def main() -> None:
    report = Report(__doc__)
    report.start()
    if jax.default_backend() == "cpu":
        peak, envs = max(_product_rate(2048), _register_rate()), 256
    else:
        peak, envs = _product_rate(8192), 262_144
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
