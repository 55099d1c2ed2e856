"""What each preset reaches, as `jaxpg train` runs it, on seeds that it was not tuned on."""

import statistics
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

import jaxpg
from benchmarks.harness import Report
from jaxpg import presets, rollout
from jaxpg.bench.timing import timed
from jaxpg.cli import process
from jaxpg.cli.settings import options_of
from jaxpg.envs.resolve import as_task
from jaxpg.options import ALGORITHMS

_FIRST_SEED = 1000  # tuning used seeds below 200


class _Uniform(struct.PyTreeNode):
    low: jax.Array
    high: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, self.low.shape, minval=self.low, maxval=self.high)

    log_prob = None  # only playing is asked of it


def _random_return(env: str) -> float:
    """Of a policy that draws uniformly among the allowed actions."""
    space, size = (task := as_task(env)).action_space, task.action_size

    def output(*_: Any) -> Any:
        zeros = jnp.zeros(size)
        return zeros if task.discrete else _Uniform(zeros + space.low, zeros + space.high)

    policy = SimpleNamespace(apply=output)
    play = jax.jit(lambda key: rollout.episode_returns(task, policy, None, key, 1000).mean())
    return float(play(jax.random.key(0)))


def _row(preset: presets.Preset, **options: Any) -> dict[str, Any]:
    algo = preset.build(mesh=process.choose_mesh(options_of(preset)), **options)
    scores, times = [], []
    for seed in range(_FIRST_SEED, _FIRST_SEED + 3):
        first = algo.init(jax.random.key(seed))
        seconds, (state, _) = timed(lambda first=first: algo.train(first, preset.updates))
        scores.append(float(algo.evaluate(state, jax.random.key(2 * seed), preset.episodes).mean()))
        times.append(seconds)
    return {
        "environment": preset.env,
        "algorithm": preset.algo,
        "median return": f"{statistics.median(scores):.4g}",
        "range": f"{min(scores):.4g} to {max(scores):.4g}",
        "M steps": int(state.env_steps) / 1e6,
        "seconds": min(times[1:]),  # the first includes compilation
        "compile s": max(times[0] - min(times[1:]), 0),
    }


def main() -> None:
    report, names = Report(__doc__), list(presets.table()["environments"])
    report.parser.add_argument("env", nargs="*")
    report.parser.add_argument("--suites", action="store_true", help="theirs, and not gymnax's")
    report.parser.add_argument("--algo", nargs="+", default=list(ALGORITHMS))
    arguments = report.start()
    for env in arguments.env or [x for x in names if ("/" in x) == arguments.suites]:
        tuned = [algo for algo in arguments.algo if algo in presets.tuned_algorithms(env)]
        rows = [_row(jaxpg.preset(env, algo)) for algo in tuned]
        if env == "MemoryChain-bsuite" and "ppo" in tuned:
            longer = _row(jaxpg.preset(env, "ppo"), env_params={"memory_length": 20})
            rows.append(longer | {"environment": "with memory_length=20"})
        report.table(f"{env}, where a random policy gets {_random_return(env):.4g}", rows)


if __name__ == "__main__":
    main()
