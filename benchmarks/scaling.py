"""Populations under `vmap`, several CPU devices, and ten times the usual size."""

from typing import Any

import jax

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # before gymnax starts the backend

import jaxpg
from benchmarks.harness import Report, race
from benchmarks.solving import SOLVED
from benchmarks.workloads import Workload


def agents_solved(
    agents: int, num_envs: int, rate: float, updates: int, backend: str = "auto"
) -> dict[str, Any]:
    algo = jaxpg.reinforce(
        "CartPole-v1", num_envs=num_envs, learning_rate=rate, entropy_coef=0, backend=backend
    )
    keys = jax.random.split(jax.random.key(0), agents)
    train = jax.jit(jax.vmap(lambda key: algo.train(algo.init(key), updates)[0]))
    result = race({"jaxpg": lambda: train(keys)}, rounds=1)["jaxpg"]
    solved = int((jax.vmap(algo.evaluate)(result["result"], keys).mean(1) >= SOLVED).sum())
    return {
        "agents": agents,
        "envs each": num_envs,
        "updates": updates,
        "seconds": result["seconds"],
        "solved": solved,
        "solved per second": solved / result["seconds"],
        "compile s": result["compile"],
    }


def _population() -> dict[str, Any]:
    many, one = Workload(16, agents=256, updates=4), Workload(4096, updates=4)
    row, alone = many.compare(rounds=3), one.measure({"jaxpg": one.jaxpg()})["jaxpg"]["rate"]
    return row | {"share of one agent with 4096": row["jaxpg M steps/s"] * 1e6 / alone}


def _devices(num_envs: int) -> dict[str, Any]:
    workload, mesh = Workload(num_envs, updates=8192 // num_envs), jax.make_mesh((2,), ("envs",))
    one, two = workload.measure({1: workload.jaxpg(), 2: workload.jaxpg(mesh=mesh)}).values()
    rates = {"one M steps/s": one["rate"] / 1e6, "two M steps/s": two["rate"] / 1e6}
    return {"envs": num_envs} | rates | {"ratio": two["rate"] / one["rate"]}


def _growth(agents: int, updates: int) -> dict[str, Any]:
    workload = Workload(16, agents=agents, updates=updates)
    algo = workload.jaxpg()
    result = workload.measure({"jaxpg": algo}, rounds=1)["jaxpg"]
    train = jax.jit(jax.vmap(lambda state: algo.train(state, updates)))
    memory = train.lower(workload.start(algo)).compile().memory_analysis()
    return {
        "agents": agents,
        "updates": updates,
        "seconds": result["seconds"] * updates,
        "MB": memory.temp_size_in_bytes / 1e6,
        "compile s": result["compile"],
    }


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("256 agents of 16 environments, beside vmapped plain JAX", [_population()])
    report.table("Agents solved", [agents_solved(256, 16, 0.02, 40)])
    report.table("Two CPU devices beside one", [_devices(n) for n in (64, 256, 2048)])
    report.table("Growth", [_growth(*size) for size in ((256, 2), (2560, 2), (256, 20))])


if __name__ == "__main__":
    main()
