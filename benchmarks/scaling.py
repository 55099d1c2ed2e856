"""Populations under `vmap`, every core beside one, and ten times the usual size."""

import os
import subprocess
import sys
from contextlib import ExitStack
from typing import Any

import jax

import jaxpg
from benchmarks.harness import Report, in_process
from benchmarks.solving import SOLVED
from benchmarks.workloads import Workload
from jaxpg.bench.timing import race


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


def _cores() -> list[dict[str, Any]]:
    """In processes of their own, since the threads are counted when JAX starts."""
    every = os.sched_getaffinity(0)

    def rates(cores: set[int], rivals: int = 0) -> dict[str, float]:
        with ExitStack() as stack:
            for _ in range(rivals):
                rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
                stack.callback(rival.kill)
            os.sched_setaffinity(0, cores)  # which a new process inherits
            stack.callback(os.sched_setaffinity, 0, every)
            return in_process("benchmarks.two_rates")

    return [
        {"cores": "one"} | rates({min(every)}),
        {"cores": "all"} | rates(every),
        {"cores": "all, beside as many busy processes"} | rates(every, len(every)),
    ]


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
    report.table("M steps/s, by cores", _cores())
    report.table("Growth", [_growth(*size) for size in ((256, 2), (2560, 2), (256, 20))])


if __name__ == "__main__":
    main()
