"""PPO beside rejax's, with the same options, and each at its best for solving CartPole.

rejax is run as it comes. Its update differs from jaxpg's in ways that docs/benchmarks.md lists.
"""

import json
from typing import Any

import jax

import jaxpg
from benchmarks.harness import Report, in_process, race
from benchmarks.solving import time_to_solve

_SMALL = {
    "env": "CartPole-v1",
    "num_envs": 5,
    "rollout_steps": 100,
    "epochs": 5,
    "minibatches": 5,
    "hidden": (64, 64),
    "learning_rate": 0.00075,
    "entropy_coef": 0.01,
    "gae_lambda": 0.95,
}
_TARGETS = {"small (rejax's own)": _SMALL, "wide": _SMALL | {"num_envs": 1024}}
_OTHER = _SMALL | {"rollout_steps": 24, "epochs": 3, "minibatches": 4}
_ONE_STEP = {"epochs": 1, "minibatches": 1}  # with which PPO is A2C
_UNTUNED = {
    "PPO, Acrobot, 96": _OTHER | {"env": "Acrobot-v1", "num_envs": 100, "hidden": (96,)},
    "PPO, Pendulum, 48x48": _OTHER | {"env": "Pendulum-v1", "num_envs": 3000, "hidden": (48, 48)},
    "PPO, Breakout, 64x64": _OTHER | {"env": "Breakout-MinAtar", "num_envs": 50},
    "A2C, CartPole, 64x64": _OTHER | _ONE_STEP | {"num_envs": 11},
    "A2C, Acrobot, 64x64": _OTHER | _ONE_STEP | {"env": "Acrobot-v1", "num_envs": 700},
}
_QUICK = {
    "env": "CartPole-v1",
    "gamma": 0.98,
    "gae_lambda": 1.0,
    "entropy_coef": 0,
    "normalize_observations": True,
}
_VARIED = "num_envs", "rollout_steps", "hidden", "epochs", "minibatches", "learning_rate", "clip"
# The best for either side in a search of both. Both try them all, and each keeps its quickest.
_CANDIDATES = [
    (16, 128, (16,), 2, 4, 0.02, 0.2),
    (8, 128, (32,), 2, 4, 0.01, 0.3),
    (16, 64, (32,), 2, 4, 0.01, 0.2),
    (4, 128, (16,), 4, 1, 0.03, 0.3),
    (4, 128, (32,), 4, 2, 0.01, 0.3),
    (8, 128, (), 4, 1, 0.2, 0.5),
]


def _same_settings(options: dict[str, Any], python: str, mesh: Any = None) -> dict[str, float]:
    batch = options["num_envs"] * options["rollout_steps"]
    updates, results = max(2, 100_000 // batch), []
    if _ONE_STEP.items() <= options.items():
        algo = jaxpg.a2c(**{name: x for name, x in options.items() if name not in _ONE_STEP})
    else:
        algo = jaxpg.ppo(mesh=mesh, **options)
    state, millions = algo.init(jax.random.key(0)), updates * batch / 1e6
    for _ in range(2):  # in turns, and each side keeps its better one
        ours = race({"jaxpg": lambda: algo.train(state, updates)}, rounds=3)["jaxpg"]
        results.append((ours, _rejax(python, "speed", updates, options)))
    ours, theirs = (min(turn["seconds"] for turn in side) for side in zip(*results, strict=True))
    return {
        "envs": options["num_envs"],
        "jaxpg M steps/s": millions / ours,
        "rejax M steps/s": millions / theirs,
        "ratio": theirs / ours,
        "jaxpg compile s": results[0][0]["compile"],
        "rejax compile s": results[0][1]["compile"],
    }


def untuned(python: str) -> list[dict[str, Any]]:
    return [{"settings": name} | _same_settings(x, python) for name, x in _UNTUNED.items()]


def _rejax(python: str, measure: str, updates: int, options: dict[str, Any]) -> dict[str, float]:
    module = "benchmarks.baselines.rejax_ppo"
    return in_process(module, measure, updates, json.dumps(options), python=python)


def _solve(values: tuple[Any, ...], python: str) -> dict[str, Any]:
    options = _QUICK | dict(zip(_VARIED, values, strict=True))
    algo = jaxpg.ppo(**options)
    ours = time_to_solve(algo.init, lambda state: algo.step(state)[0], algo.evaluate, patience=1)
    theirs = _rejax(python, "solve", 1, options)["seconds"]
    return {"settings": values, "jaxpg s": ours, "rejax s": theirs}


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    report = Report(__doc__)
    report.parser.add_argument("python", help="an interpreter that has rejax 0.1.3, gymnax 0.0.9")
    python = report.start().python
    rows = [{"settings": name} | _same_settings(x, python) for name, x in _TARGETS.items()]
    split = _same_settings(_TARGETS["wide"], python, jax.make_mesh((2,), ("envs",)))
    rows.append({"settings": "wide, jaxpg on two devices and rejax on one"} | split)
    report.table("The same options", rows)
    rows = [_solve(values, python) for values in _CANDIDATES]
    best = {side: min(row[side] for row in rows) for side in ("jaxpg s", "rejax s")}
    rows.append({"settings": "each side's best"} | best)
    report.table(
        "Time to solve CartPole", [x | {"ratio": x["rejax s"] / x["jaxpg s"]} for x in rows]
    )


if __name__ == "__main__":
    main()
