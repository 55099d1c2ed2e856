"""The headline: REINFORCE on CartPole, beside plain JAX and the textbook recipe in PyTorch."""

import statistics
from importlib.util import find_spec
from typing import Any

import jax

import jaxpg
from benchmarks.commands import Sandbox, sandbox
from benchmarks.harness import Report, in_process
from benchmarks.solving import SOLVED
from benchmarks.workloads import HEADLINE, Workload, reinforce_solve_seconds, steps_of
from jaxpg.bench.timing import timed
from jaxpg.runs import log


def _megabytes(workload: Workload) -> dict[str, float]:
    """What XLA reserves for one update."""

    def of(algo: Any) -> float:
        step = jax.jit(algo.step).lower(jax.eval_shape(algo.init, jax.random.key(0)))
        return step.compile().memory_analysis().temp_size_in_bytes / 1e6

    return {"jaxpg MB": of(workload.jaxpg()), "plain MB": of(workload.plain())}


def _throughput() -> list[dict[str, Any]]:
    workloads = [Workload(n, updates=max(1, 2048 // n)) for n in (16, 64, 256, 2048, 8192)]
    workloads += [Workload(256, policy=policy, updates=4) for policy in ("64x64", "own")]
    return [x.compare(rounds=3 if x.num_envs > 2048 else 5) for x in workloads]


def _command_line(box: Sandbox, name: str, num_envs: int, updates: int) -> dict[str, Any]:
    """From a real run's own log, with its checkpoints, beside the same training from Python."""
    algo = getattr(jaxpg, name)("CartPole-v1", num_envs=num_envs)
    state, rates = algo.init(jax.random.key(0)), []
    flags = "--algo", name, "--preset", "none", "--num-envs", num_envs, "--updates", updates
    jax.block_until_ready(algo.train(state, updates))
    for turn in range(5):
        box.jaxpg_seconds("train", *flags, "--out", folder := box.folder / f"{name}-{turn}")
        logged = log.read(folder / "metrics.csv")
        seconds, (_, metrics) = timed(lambda: algo.train(state, updates))
        rates.append((logged["env_steps"][-1] / logged["seconds"][-1], steps_of(metrics) / seconds))
    command, python = map(statistics.median, zip(*rates, strict=True))
    row = {"command M steps/s": command / 1e6, "Python M steps/s": python / 1e6}
    return {"algorithm": name, "envs": num_envs} | row | {"ratio": command / python}


def _on_two_devices() -> dict[str, float]:
    """Plain JAX runs its loops on one core, unless it is split over CPU devices by a flag."""
    turns = [
        (
            HEADLINE.measure({"jaxpg": HEADLINE.jaxpg()})["jaxpg"]["rate"],
            in_process("benchmarks.plain_on_two_devices"),
        )
        for _ in range(3)
    ]
    ours, plain = map(statistics.median, zip(*turns, strict=True))
    return {"jaxpg M steps/s": ours / 1e6, "plain M steps/s": plain / 1e6, "ratio": ours / plain}


def _textbook(rate: float) -> list[dict[str, Any]]:
    runs = [in_process("benchmarks.baselines.textbook", seed) for seed in range(3)]
    return [
        {
            "seed": seed,
            "steps/s": run["rate"],
            "jaxpg over it": rate / run["rate"],
            "seconds to solve": run["solved_at"] or "did not",
            "process MB": run["bytes"] / 1e6,
        }
        for seed, run in enumerate(runs)
    ]


def _other_goals(box: Sandbox) -> dict[str, float]:
    algo = jaxpg.reinforce("CartPole-v1")
    keys = map(jax.random.key, range(64))
    scores = [algo.evaluate(algo.train(algo.init(key), 100)[0], key).mean() for key in keys]
    ours = {"jaxpg": HEADLINE.jaxpg()}
    short, full = (
        Workload(256, updates=8, trained=x).measure(ours)["jaxpg"] for x in (False, True)
    )
    cold = [(box.jaxpg_seconds("train", cold=True), box.import_seconds()) for _ in range(3)]
    train, imports = map(statistics.median, zip(*cold, strict=True))
    large = box.jaxpg_peak_bytes("train", "--num-envs", 65_536, "--updates", 2)
    return {
        "seeds of 64 that the defaults solve in 100 updates": sum(
            bool(x >= SOLVED) for x in scores
        ),
        "an untrained update's cost, over a full-length one's": short["seconds"] / full["seconds"],
        "jaxpg train, cold, whole process, seconds": train,
        "the same, over importing gymnax, flax and optax": train / imports,
        "jaxpg train --num-envs 65536, whole process, GB": large / 1e9,
    }


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("Training on full-length episodes, from Python", rows := _throughput())
    report.table("Beside plain JAX on two devices, 256 environments", [_on_two_devices()])
    report.table("Memory of an update, 256 environments", [_megabytes(HEADLINE)])
    report.table("Time to solve", [reinforce_solve_seconds(*x) for x in ((64, 0.01), (32, 0.02))])
    with sandbox() as box:
        runs = ("reinforce", 256, 1500), ("ppo", 64, 1500)
        report.table("From the command line", [_command_line(box, *run) for run in runs])
        report.table(
            "Other goals", [{"measure": k, "value": v} for k, v in _other_goals(box).items()]
        )
    if find_spec("torch"):
        report.table("The textbook recipe in PyTorch", _textbook(1e6 * rows[2]["jaxpg M steps/s"]))
    else:
        print("\nFor the textbook recipe in PyTorch too: pip install '.[benchmark]'")


if __name__ == "__main__":
    main()
