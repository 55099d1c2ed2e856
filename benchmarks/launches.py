"""Launches and temporary memory of one update on CartPole, compiled for an H100 and not run."""

from typing import Any

import jaxpg
from benchmarks.harness import Report

_WORKLOADS = [
    ("reinforce", {"num_envs": 1024}),
    ("reinforce", {"num_envs": 65_536}),
    ("a2c", {"num_envs": 4096}),
    ("ppo", {"num_envs": 4096}),
]


def _row(name: str, options: dict[str, Any]) -> dict[str, Any]:
    row, mesh = {"algorithm": name, **options}, jaxpg.bench.card("H100")
    for backend in "fused", "xla", "reference":
        algo = getattr(jaxpg, name)("CartPole-v1", mesh=mesh, backend=backend, **options)
        launches, memory = jaxpg.bench.cost(algo)
        row |= {f"{backend} launches": launches, f"{backend} MB": memory / 1e6}
    return row


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("One update", [_row(*workload) for workload in _WORKLOADS])


if __name__ == "__main__":
    main()
