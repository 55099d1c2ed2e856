"""Whether the plain defaults learn, on every gymnax environment. Exits with 1 if they do not.

In the median over seeds, no algorithm may end below where it began, and where one makes clear
progress on every seed, all must.
"""

import math
import statistics
import sys
from typing import Any, NamedTuple

import gymnax
import jax
import numpy as np

import jaxpg
from benchmarks.harness import Report
from jaxpg.envs.resolve import as_task
from jaxpg.options import ALGORITHMS

_FIRST_SEED = 1000
_EPISODES = 1000
_CLEAR = 4  # standard errors


class Change(NamedTuple):
    start: float
    end: float
    in_standard_errors: float


def _changes(algo: jaxpg.Algorithm, updates: int, seeds: int) -> list[Change]:
    changes = []
    for seed in range(_FIRST_SEED, _FIRST_SEED + seeds):
        first, key = algo.init(jax.random.key(seed)), jax.random.key(2 * seed)
        states = first, algo.train(first, updates)[0]
        start, end = (np.float64(algo.evaluate(state, key, _EPISODES)) for state in states)
        error = math.sqrt((start.var() + end.var()) / _EPISODES) + 1e-9
        changes.append(Change(start.mean(), end.mean(), (end.mean() - start.mean()) / error))
    return changes


def _row(env: str) -> dict[str, Any]:
    is_picture = as_task(env).observation_shape.ndim == 3  # and so many times slower
    updates, seeds = (100, 1) if is_picture else (500, 3)
    results = {name: _changes(getattr(jaxpg, name)(env), updates, seeds) for name in ALGORITHMS}
    gains = {
        name: statistics.median(x.in_standard_errors for x in each)
        for name, each in results.items()
    }
    flat = [name for name in gains if gains[name] < _CLEAR]
    faults = [f"{name} fell" for name in gains if gains[name] < -_CLEAR]
    # A goal that only some seeds stumble on, as in MountainCar, sets no standard for the others.
    is_learned = any(all(x.in_standard_errors >= _CLEAR for x in each) for each in results.values())
    faults += [f"{name} stayed flat" for name in flat if is_learned]
    return {
        "environment": env,
        "start": statistics.mean(x.start for each in results.values() for x in each),
        **{name: statistics.median(x.end for x in each) for name, each in results.items()},
        "lowest seed": min(x.end for each in results.values() for x in each),
        "faults": ", ".join(faults),
    }


def main() -> None:
    report = Report(__doc__)
    # MNISTBandit downloads its images, so it is run only when it is named.
    names = [name for name in gymnax.registered_envs if not name.startswith("MNIST")]
    report.parser.add_argument("env", nargs="*", default=names)
    rows = [_row(env) for env in report.start().env]
    report.table("Median return after training with the defaults", rows)
    sys.exit(any(row["faults"] for row in rows))


if __name__ == "__main__":
    main()
