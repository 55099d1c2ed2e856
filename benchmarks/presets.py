"""What each preset reaches, as `jaxpg train` runs it, on seeds that it was not tuned on."""

import statistics
from typing import Any

import jax

import jaxpg
from benchmarks.harness import Report
from jaxpg import presets
from jaxpg.bench.timing import timed
from jaxpg.cli import process
from jaxpg.cli.settings import options_of
from jaxpg.options import ALGORITHMS

_FIRST_SEED = 1000  # tuning used seeds below 100


def _row(preset: presets.Preset) -> dict[str, Any]:
    algo = preset.build(mesh=process.choose_mesh(options_of(preset)))
    scores, times = [], []
    for seed in range(_FIRST_SEED, _FIRST_SEED + (3 if "MinAtar" in preset.env else 5)):
        first = algo.init(jax.random.key(seed))
        seconds, (state, _) = timed(lambda first=first: algo.train(first, preset.updates))
        scores.append(float(algo.evaluate(state, jax.random.key(2 * seed), 100).mean()))
        times.append(seconds)
    return {
        "environment": preset.env,
        "algorithm": preset.algo,
        "median return": f"{statistics.median(scores):.4g}",
        "range": f"{min(scores):.4g} to {max(scores):.4g}",
        "M steps": int(state.env_steps) / 1e6,
        "seconds": min(times[1:]),  # the first includes compilation
    }


def main() -> None:
    report, names = Report(__doc__), list(presets.table()["environments"])
    report.parser.add_argument("env", nargs="*", default=names)
    report.parser.add_argument("--algo", nargs="+", default=list(ALGORITHMS))
    arguments = report.start()
    for env in arguments.env:
        report.table(env, [_row(jaxpg.preset(env, algo)) for algo in arguments.algo])


if __name__ == "__main__":
    main()
