"""What the diagnostics cost: training as it is, and without them."""

from typing import Any
from unittest import mock

import jax

import jaxpg
from benchmarks.harness import Report
from jaxpg import objectives
from jaxpg.algorithms import ppo, reinforce
from jaxpg.bench.timing import race

_CASES: list[tuple[str, dict[str, Any], int]] = [
    ("ppo", {"num_envs": 8}, 50),
    ("ppo", {"num_envs": 1024}, 1),
    ("a2c", {"num_envs": 8, "rollout_steps": 16}, 300),
    ("a2c", {"num_envs": 1024}, 1),
    ("reinforce", {"num_envs": 256, "baseline": "value"}, 5),  # with episodes that are still short
    ("reinforce", {"num_envs": 64, "baseline": "value"}, 30),
]


def _objective_alone(clip: Any, bonus: Any, prediction: Any, *terms: jax.Array) -> Any:
    return objectives.clipped_objective(prediction.distribution, *terms, clip, bonus), {}


def _row(name: str, options: dict[str, Any], updates: int) -> dict[str, Any]:
    full, bare = (getattr(jaxpg, name)("CartPole-v1", **options) for _ in range(2))
    state = full.init(jax.random.key(0))

    def without(state: jaxpg.State) -> Any:
        state, metrics = bare.train(state, updates)
        return state, metrics._replace(diagnostics={})

    # Some are computed inside a kernel, where XLA cannot drop them.
    no_fit = mock.patch.object(reinforce, "ValueFit", of=mock.Mock(return_value=None))
    with no_fit, mock.patch.object(ppo, "_objective_and_diagnostics", _objective_alone):
        compiled = jax.jit(without).lower(state).compile()
    sides = {"with": lambda: full.train(state, updates), "without": lambda: compiled(state)}
    longer, shorter = (x["seconds"] for x in race(sides, rounds=200).values())
    return {
        "algorithm": name,
        "options": options,
        "ms per update": 1e3 * longer / updates,
        "% more": 100 * (longer / shorter - 1),
    }


def main() -> None:
    report = Report(__doc__)
    report.start()
    report.table("The cost of the diagnostics", [_row(*case) for case in _CASES])


if __name__ == "__main__":
    main()
