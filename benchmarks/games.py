"""Time to a given NashConv: self-play beside a NumPy loop of the vanilla rule, and beside an LP."""

import time
from typing import Any

import jax
import numpy as np
from scipy import optimize, special

from benchmarks.harness import Report
from jaxpg import games
from jaxpg.bench.timing import timed

_CHUNK = 20


def linear_program(payoff: np.ndarray, **options: Any) -> tuple[float, np.ndarray]:
    """The game's value, and a strategy with which the row player guarantees it."""
    rows, columns = payoff.shape
    solution = optimize.linprog(
        c=np.r_[np.zeros(rows), -1],
        A_ub=np.c_[-payoff.T, np.ones(columns)],
        b_ub=np.zeros(columns),
        A_eq=[np.r_[np.ones(rows), 0]],
        b_eq=[1],
        bounds=[(0, None)] * rows + [(None, None)],
        **options,
    )
    return (solution.x[-1], solution.x[:-1]) if solution.success else (np.nan, np.zeros(rows))


def _numpy_vanilla(payoff: np.ndarray, target: float, patience: float) -> dict[str, Any]:
    """`pi * (R - J)` into Adam, at jaxpg's default rates. It cycles, so its best step counts."""
    table, rates, start = payoff.astype(np.float32), (0.03, 0.005), time.perf_counter()
    logits, means, squares = ([np.zeros(n, np.float32) for n in table.shape] for _ in range(3))
    steps, gap = 0, np.inf
    while gap > target and time.perf_counter() - start < patience:
        probs = [special.softmax(x) for x in logits]
        rewards = table @ probs[1], -(probs[0] @ table)
        steps, gap = steps + 1, min(gap, rewards[0].max() + rewards[1].max())
        for i in range(2):
            gradient = probs[i] * (rewards[i] - probs[i] @ rewards[i])
            means[i] += 0.1 * (gradient - means[i])
            squares[i] += 0.001 * (gradient**2 - squares[i])
            scale = np.sqrt(squares[i] / (1 - 0.999**steps)) + 1e-8
            logits[i] += rates[i] / (1 - 0.9**steps) * means[i] / scale
    return {"seconds": time.perf_counter() - start, "steps": steps, "NashConv": float(gap)}


def _self_play(payoff: np.ndarray, target: float, patience: float) -> dict[str, Any]:
    algo = games.self_play(payoff)
    state = algo.init(jax.random.key(0))
    compile_seconds, start = timed(lambda: algo.train(state, _CHUNK))[0], time.perf_counter()
    steps, gap = 0, np.inf
    while gap > target and time.perf_counter() - start < patience:
        state, metrics = algo.train(state, _CHUNK)
        steps, gap = steps + _CHUNK, float(np.asarray(metrics.nash_conv)[-1])
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "steps": steps, "NashConv": gap, "compile": compile_seconds}


def _exact(payoff: np.ndarray, target: float, patience: float) -> dict[str, Any]:
    limit = {"time_limit": 10 * patience}
    seconds, (value, _) = timed(lambda: linear_program(payoff, method="highs-ipm", options=limit))
    return {"seconds": seconds, "NashConv": np.inf if np.isnan(value) else 0.0}


def main() -> None:
    report = Report(__doc__)
    report.parser.add_argument("--patience", type=float, default=10, help="seconds per loop")
    patience = report.start().patience
    large = np.random.default_rng(0).random((2000, 2000))
    solvers = {"jaxpg": _self_play, "NumPy, vanilla": _numpy_vanilla, "HiGHS LP": _exact}
    for name, payoff in {"The riddle": games.ruby_riddle().payoff, "2000 x 2000": large}.items():
        rows = [{"solver": who} | solve(payoff, 1e-3, patience) for who, solve in solvers.items()]
        report.table(f"{name}: to NashConv 0.001, or until out of patience", rows)


if __name__ == "__main__":
    main()
