"""On an NVIDIA GPU: checks that the fused kernels agree with the reference, and then times them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax

import jaxpg
from benchmarks import agreement
from benchmarks.harness import Report
from benchmarks.scaling import agents_solved
from benchmarks.workloads import Workload, reinforce_solve_seconds, trained_params
from jaxpg.bench.agreement import TOLERANCE

_SIZES = 64, 1024, 16_384, 65_536, 262_144
_MOST_PLAIN = 65_536  # beyond this, its activations do not fit in 80 GB


def _agreement() -> list[dict[str, Any]]:
    def update(env: str) -> dict[str, Any]:
        error = agreement.update_error(env, num_envs=37, horizon=47)
        return {"check": f"one update against the reference's, {env}", "relative error": error}

    with ThreadPoolExecutor() as pool:  # compilation overlaps
        rows = list(pool.map(update, agreement.CLASSIC_CONTROL))
    algo = jaxpg.reinforce("CartPole-v1", num_envs=1024)
    error = agreement.float64_error(algo, algo.train(algo.init(jax.random.key(0)), 10)[0].params)
    return [*rows, {"check": "the gradient against float64 autodiff", "relative error": error}]


def _throughput(num_envs: int) -> dict[str, Any]:
    workload = Workload(num_envs, updates=10 if num_envs <= 1024 else 2)
    algos = {"fused": workload.jaxpg(backend="fused")}
    if num_envs <= _MOST_PLAIN:
        algos |= {"own module": replace(workload, policy="own").jaxpg(), "plain": workload.plain()}
    results = workload.measure(algos)
    row = {"envs": num_envs} | {f"{k} G steps/s": x["rate"] / 1e9 for k, x in results.items()}
    row["fused ms/update"] = results["fused"]["seconds"] * 1e3
    if "plain" in results:
        row["fused ratio"] = results["fused"]["rate"] / results["plain"]["rate"]
        row["own ratio"] = results["own module"]["rate"] / results["plain"]["rate"]
    return row | {"fused compile s": results["fused"]["compile"]}


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("Agreement", checks := _agreement())
    if not all(check["relative error"] < TOLERANCE for check in checks):
        raise SystemExit("The kernels disagree, so their speed means nothing.")
    trained_params("CartPole-v1", "128")
    report.table("Training on full-length episodes", rows := list(map(_throughput, _SIZES)))
    names = "fused", "own module", "plain"
    best = {name: max(row.get(f"{name} G steps/s", 0) for row in rows) for name in names}
    ratios = [{"path": k, "G steps/s": x, "ratio": x / best["plain"]} for k, x in best.items()]
    report.table("Each at its best batch size", ratios)
    report.table("Time to solve", [reinforce_solve_seconds(64, 0.01, "fused")])
    report.table(
        "A population, with the default settings", [agents_solved(1024, 64, 0.01, 100, "fused")]
    )


if __name__ == "__main__":
    main()
