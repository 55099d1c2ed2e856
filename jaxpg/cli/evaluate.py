"""`jaxpg eval`."""

import math

from jaxpg.cli import output, reopening
from jaxpg.cli.arguments import Count, EnvParams, Greedy, Json, Randomize, RunPath, Seed
from jaxpg.cli.reopening import OwnCode
from jaxpg.cli.settings import physics
from jaxpg.runs.directory import RunDirectory


def evaluate(
    directory: RunPath,
    /,
    *,
    episodes: Count = 100,
    greedy: Greedy = False,
    seed: Seed = 0,
    env_params: EnvParams = None,
    randomize: Randomize = None,
    json: Json = False,
    code: OwnCode | None = None,
) -> None:
    """Measure a saved policy on fresh episodes.

    Their physics are fixed or drawn as in training, unless you say otherwise.

    Args:
        episodes: How many to play.
        seed: Seeds them.
    """
    algo, state = reopening.to_play(RunDirectory(directory), code, **physics(env_params, randomize))

    import jax
    import numpy as np
    from scipy import special

    returns = np.asarray(algo.evaluate(state, jax.random.key(seed), episodes, greedy), float)
    mean, deviation = returns.mean(), returns.std(ddof=1) if episodes > 1 else math.nan
    margin = special.stdtrit(episodes - 1, 0.975) * deviation / math.sqrt(episodes)
    if json:
        output.print_json(
            {
                "mean_return": mean,
                "interval": [mean - margin, mean + margin],
                "std": deviation,
                "min": returns.min(),
                "median": np.median(returns),
                "max": returns.max(),
                "episodes": episodes,
                "greedy": greedy,
                "updates": int(state.updates),
            }
        )
        return
    kind = "greedy" if greedy else "sampled"
    print(f"Mean return {mean:.5g} over {episodes} {kind} episodes, at update {state.updates}.")
    if episodes > 1:
        print(f"95% interval of the mean: {mean - margin:.5g} to {mean + margin:.5g}.")
        print(f"Deviation {deviation:.3g}; from {returns.min():.5g} to {returns.max():.5g}.")
