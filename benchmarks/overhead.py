"""What progress, metrics and checkpoints cost, against bare `algo.train`, on runs of over 10 s."""

import statistics
import tempfile
from typing import Any

import jax
import psutil

import jaxpg
from benchmarks.harness import Report
from benchmarks.workloads import STILL, trained_params
from jaxpg.bench.timing import timed
from jaxpg.cli import progress
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan
from jaxpg.runs.training import Trainer

_SECONDS = 11


def _row(num_envs: int) -> dict[str, Any]:
    algo = jaxpg.reinforce("CartPole-v1", num_envs=num_envs, learning_rate=STILL)
    state = algo.init(jax.random.key(0), trained_params("CartPole-v1", "128"))
    updates = int(_SECONDS * 200 / min(timed(lambda: algo.train(state, 200))[0] for _ in range(3)))
    bare = jax.jit(lambda state: algo.train(state, updates)).lower(state).compile()
    trainer, memory = Trainer(algo, state, Plan(updates)), []
    trainer.stepper.wait_until_compiled()

    def with_everything() -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            progress.display("update", 0, updates) as show,
        ):
            trainer.train(state, RunDirectory(folder), [progress.Meter(show, 0)])
        memory.append(psutil.Process().memory_info().rss / 1e6)

    pairs = [(timed(lambda: bare(state))[0], timed(with_everything)[0]) for _ in range(4)]
    without, with_all = map(statistics.median, zip(*pairs, strict=True))
    return {
        "envs": num_envs,
        "updates": updates,
        "bare s": without,
        "with everything s": with_all,
        "overhead %": 100 * (with_all / without - 1),
        "MB after the first run": memory[0],
        "MB after the fourth": memory[-1],
    }


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("Overhead", [_row(4), _row(256)])


if __name__ == "__main__":
    main()
