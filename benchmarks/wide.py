"""Everything beside a baseline, at sizes that nothing was tuned for."""

import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import optax

import jaxpg
from benchmarks import ppo
from benchmarks.baselines.plain import PlainReinforce
from benchmarks.commands import sandbox
from benchmarks.harness import Report
from benchmarks.workloads import Workload
from jaxpg.bench.timing import race, timed

_GAME_SIZES = 7, 170, 1300
_REINFORCE = [
    Workload(1, updates=100),
    Workload(1, policy="48x48", updates=100),
    Workload(7, trained=False, updates=50, loop=True),
    Workload(37, policy="own", updates=20, loop=True),
    Workload(100, policy="200", updates=5),
    Workload(777, trained=False, updates=2),
    Workload(1500, policy="48x48"),
    Workload(16_384),
    Workload(3, "Acrobot-v1", trained=False, updates=30),
    Workload(300, "Acrobot-v1", updates=2),
    Workload(1000, "Acrobot-v1", "own", trained=False),
    Workload(11, "Pendulum-v1", "48x48", trained=False, updates=50, loop=True),
    Workload(500, "Pendulum-v1", updates=3),
    Workload(5000, "Pendulum-v1", "own"),
    Workload(6, "Breakout-MinAtar", "48x48", trained=False, updates=5),
    Workload(150, "Breakout-MinAtar", "own"),
    Workload(10, agents=50),
]


def _reinforce(workload: Workload) -> dict[str, Any]:
    call = "step" if workload.loop else f"vmap x {workload.agents}" if workload.agents else "train"
    row = {"environment": workload.env, "trained": workload.trained, "call": call}
    return row | workload.compare(rounds=1 if workload.num_envs > 2000 else 3)


def _pair(name: str, ours: Callable[[], Any], plain: Callable[[], Any]) -> dict[str, Any]:
    results = race({"jaxpg": ours, "plain": plain}, rounds=15)
    return _row(name, *(result["seconds"] for result in results.values()))


def _row(name: str, ours: float, plain: float) -> dict[str, Any]:
    return {"call": name, "jaxpg ms": 1e3 * ours, "plain ms": 1e3 * plain, "ratio": plain / ours}


def _other_calls() -> list[dict[str, Any]]:
    workload, key, seen = Workload(8), jax.random.key(0), np.zeros(4, np.float32)
    sides = [(algo, workload.start(algo)) for algo in (workload.jaxpg(), workload.plain())]

    def act(algo: Any, state: Any) -> list[int]:
        return [int(algo.act(state, key, seen)) for _ in range(1000)]

    return [
        *(
            _pair(f"evaluate, {n} episodes", *(partial(a.evaluate, s, key, n) for a, s in sides))
            for n in (10, 3000)
        ),
        _pair("act, 1000 times", *(partial(act, *side) for side in sides)),
    ]


def _sweep() -> dict[str, Any]:
    """Both sides compile on every call, as a sweep does."""
    rates, seeds, policy = np.array([0.003, 0.01, 0.03]), 5, jaxpg.MLP(2)

    def member(rate: jax.Array, key: jax.Array) -> jax.Array:
        algo = PlainReinforce("CartPole-v1", policy, 24, rate)
        return algo.evaluate(algo.train(algo.init(key), 60)[0], key).mean()

    def plain() -> jax.Array:
        keys = jax.random.split(jax.random.key(0), len(rates) * seeds)
        return jax.jit(jax.vmap(member))(rates.repeat(seeds), keys)

    grid = {"learning_rate": rates}
    options = {"seeds": seeds, "updates": 60, "num_envs": 24, "entropy_coef": 0}
    ours = partial(jaxpg.sweep, "CartPole-v1", grid, **options)
    return _row("sweep of 15 members, with compilation", timed(ours)[0], timed(plain)[0])


def _game(shape: tuple[int, int]) -> dict[str, Any]:
    payoff, adam = jax.device_put(np.random.default_rng(0).random(shape)), optax.adam(0.03)
    algo = jaxpg.games.self_play(payoff, method="vanilla")
    state = algo.init(jax.random.key(0))

    @jax.jit
    def plain(payoff: jax.Array, logits: Any) -> Any:
        def step(carry: Any, _: None) -> Any:
            row, column = map(jax.nn.softmax, carry[0])
            wins, losses = payoff @ column, row @ payoff
            value = row @ wins
            slopes = row * (value - wins), column * (losses - value)
            updates, opt_state = adam.update(slopes, carry[1])
            carry = optax.apply_updates(carry[0], updates), opt_state
            return carry, (value, wins.max() - losses.min())

        return jax.lax.scan(step, (logits, adam.init(logits)), length=1000)

    start = state.row_logits, state.column_logits
    name = "self-play, {} x {}, 1000 steps".format(*shape)
    return _pair(name, lambda: algo.train(state, 1000), lambda: plain(payoff, start))


def _commands() -> list[dict[str, Any]]:
    commands = [
        "train --help",
        "train",
        "train acrobot-v1 --algo ppo --updates 10",
        "train --eval-every 1 --keep-best",
        "train --start-from runs/CartPole-v1-reinforce-1 --env-params gravity=20",
        "resume runs/CartPole-v1-reinforce-1 --updates {}",
        "eval runs/CartPole-v1-reinforce-1",
        "render runs/CartPole-v1-reinforce-1",
        "plot runs/CartPole-v1-reinforce-1",
        "sweep --grid learning_rate=0.01,0.03 --seeds 4 --updates 40",
        "sweep --grid algo=reinforce,a2c,ppo --seeds 4 --updates 40",
        *(["export runs/CartPole-v1-reinforce-1 --overwrite"] if find_spec("jax2onnx") else []),
        *(f"game {size}.csv" for size in _GAME_SIZES),
        "riddle",
    ]
    with sandbox() as box:
        for size in _GAME_SIZES:
            payoff = np.random.default_rng(0).normal(size=(size, size))
            np.savetxt(box.folder / f"{size}.csv", payoff, "%.6f", ",")
        rows = [
            {
                "command": f"jaxpg {command.format('N')}",
                "cold s": box.jaxpg_seconds(*command.format(150).split(), cold=True),
                "warm s": box.jaxpg_seconds(*command.format(200).split()),
            }
            for command in commands
        ]
        return [*rows, {"command": "import gymnax, flax, optax", "warm s": box.import_seconds()}]


def main() -> None:
    report, parts = Report(__doc__), ["reinforce", "calls", "commands"]
    report.parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    report.parser.add_argument("--rejax", metavar="PYTHON", help="adds A2C and PPO: see ppo.py")
    arguments = report.start()
    if "reinforce" in arguments.parts:
        rows = [_reinforce(workload) for workload in _REINFORCE]
        even = [row["ratio"] for row in rows if row["share in episodes"] > 0.95]
        label = f"geometric mean of the {len(even)} with full-length episodes"
        mean = {"environment": label, "ratio": statistics.geometric_mean(even)}
        report.table("REINFORCE", [*rows, mean])
    if "calls" in arguments.parts:
        report.table("Other calls", [*_other_calls(), _sweep(), _game((13, 7)), _game((900, 333))])
    if "commands" in arguments.parts:
        report.table("Commands, whole process", _commands())
    if arguments.rejax:
        report.table("A2C and PPO, beside rejax", ppo.untuned(arguments.rejax))


if __name__ == "__main__":
    main()
