"""PPO beside rejax's, with the same options, and each at its best for solving CartPole.

rejax is run as it comes. Its update differs from jaxpg's in ways that docs/benchmarks.md lists.
"""

import json
import subprocess
from subprocess import PIPE
from typing import Any

import jax

import jaxpg
from benchmarks.harness import ROOT, Report, in_process
from benchmarks.solving import time_to_solve
from jaxpg.bench.timing import race
from jaxpg.options import PPOOptions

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
_DEFAULTS = {"env": "CartPole-v1"} | {
    name: getattr(PPOOptions, name)
    for name in ("rollout_steps", "epochs", "minibatches", "hidden", "learning_rate", "gae_lambda")
}
_RLTOOLS = _DEFAULTS | {
    "env": "Pendulum-v1",
    "num_envs": 4,
    "rollout_steps": 1024,
    "epochs": 2,
    "minibatches": 16,
    "activation": "relu",
    "normalize_observations": True,
    "gamma": 0.9,
    "learning_rate": 0.001,
}
_TARGETS = {
    **{f"PPO's defaults, {n}": _DEFAULTS | {"num_envs": n} for n in (64, 256, 1024, 4096)},
    "PPO, Pendulum, RLtools' settings": _RLTOOLS,
    "PPO, CartPole, rejax's settings": _SMALL,
}
_OTHER = _SMALL | {"rollout_steps": 24, "epochs": 3, "minibatches": 4}
_ONE_STEP = {"epochs": 1, "minibatches": 1}  # with which PPO is A2C
_UNTUNED = {
    "PPO, Acrobot, 96": _OTHER | {"env": "Acrobot-v1", "num_envs": 100, "hidden": (96,)},
    "PPO, Pendulum, 48x48": _OTHER | {"env": "Pendulum-v1", "num_envs": 3000, "hidden": (48, 48)},
    "PPO, MountainCar, 64x64": _OTHER | {"env": "MountainCar-v0", "num_envs": 18},
    "A2C, CartPole, 64x64": _OTHER | _ONE_STEP | {"num_envs": 11},
    "A2C, Acrobot, 64x64": _OTHER | _ONE_STEP | {"env": "Acrobot-v1", "num_envs": 700},
    "PPO, Breakout, 64x64": _OTHER | {"env": "Breakout-MinAtar", "num_envs": 50},
    "PPO, Asterix, 64x64": _OTHER | {"env": "Asterix-MinAtar", "num_envs": 200},
    "PPO, Freeway, 128": _OTHER | {"env": "Freeway-MinAtar", "num_envs": 24, "hidden": (128,)},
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


def _rejax(measure: str, updates: int, options: dict[str, Any]) -> list[str]:
    return ["benchmarks.baselines.rejax_ppo", measure, str(updates), json.dumps(options)]


def _same_settings(options: dict[str, Any], python: str) -> dict[str, float]:
    batch = options["num_envs"] * options["rollout_steps"]
    updates = max(2, 100_000 // batch)
    if _ONE_STEP.items() <= options.items():
        algo = jaxpg.a2c(**{name: x for name, x in options.items() if name not in _ONE_STEP})
    else:
        algo = jaxpg.ppo(**options)
    state = algo.init(jax.random.key(0))
    command = [python, "-m", *_rejax("speed", updates, options)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, cwd=ROOT, bufsize=0) as peer:
        peer.stdout.readline()

        def take_a_turn() -> None:
            peer.stdin.write(b"\n")
            if not peer.stdout.readline():
                raise RuntimeError("rejax stopped")

        sides = {"jaxpg": lambda: algo.train(state, updates), "rejax": take_a_turn}
        ours, theirs = race(sides, rounds=7).values()
    return {
        "envs": options["num_envs"],
        "jaxpg M steps/s": updates * batch / ours["seconds"] / 1e6,
        "rejax M steps/s": updates * batch / theirs["seconds"] / 1e6,
        "ratio": theirs["seconds"] / ours["seconds"],
        "jaxpg compile s": ours["compile"],
        "rejax compile s": theirs["compile"],
    }


def untuned(python: str) -> list[dict[str, Any]]:
    return [{"settings": name} | _same_settings(x, python) for name, x in _UNTUNED.items()]


def _solve(values: tuple[Any, ...], python: str) -> dict[str, Any]:
    options = _QUICK | dict(zip(_VARIED, values, strict=True))
    algo = jaxpg.ppo(**options)
    ours = time_to_solve(algo.init, lambda state: algo.step(state)[0], algo.evaluate, patience=1)
    theirs = in_process(*_rejax("solve", 1, options), python=python)
    return {"settings": values, "jaxpg s": ours, "rejax s": theirs}


def main() -> None:
    report = Report(__doc__)
    report.parser.add_argument("python", help="an interpreter that has rejax 0.1.3, gymnax 0.0.9")
    python = report.start().python
    rows = [{"settings": name} | _same_settings(x, python) for name, x in _TARGETS.items()]
    report.table("The same options", rows)
    rows = [_solve(values, python) for values in _CANDIDATES]
    best = {side: min(row[side] for row in rows) for side in ("jaxpg s", "rejax s")}
    rows.append({"settings": "each side's best"} | best)
    report.table(
        "Time to solve CartPole", [x | {"ratio": x["rejax s"] / x["jaxpg s"]} for x in rows]
    )


if __name__ == "__main__":
    main()
