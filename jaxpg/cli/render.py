"""`jaxpg render`."""

import sys
from contextlib import redirect_stdout

from jaxpg.cli import process, reopening
from jaxpg.cli.arguments import (
    Count,
    EnvParams,
    GifPath,
    Greedy,
    OptionalCount,
    Randomize,
    RunPath,
    Seed,
)
from jaxpg.cli.reopening import OwnCode
from jaxpg.cli.settings import physics
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.files import check_writable


def render(
    directory: RunPath,
    /,
    *,
    out: GifPath = None,
    episodes: Count = 1,
    steps: OptionalCount = None,
    greedy: Greedy = False,
    seed: Seed = 0,
    env_params: EnvParams = None,
    randomize: Randomize = None,
    code: OwnCode | None = None,
) -> None:
    """Make a GIF of a saved policy playing.

    Args:
        out: The file to write. Default: episode.gif in the run's directory.
        episodes: How many to show, one after another.
        steps: Show at most so many of each.
        seed: Seeds them.
    """
    run = RunDirectory(directory)
    record = run.read_record()
    check_writable(out := out or run.path / "episode.gif")
    process.draw_without_a_display()
    algo, state = reopening.to_play(run, code, **physics(env_params, randomize))

    import jax

    from jaxpg.runs import animation, replay

    name = getattr(algo.env, "name", record.env) if "env" in record.own else record.env
    write = animation.writer(algo.task, name)
    most_steps = steps or algo.task.horizon(None)
    played = replay.episodes(algo, state, jax.random.key(seed), episodes, most_steps, greedy)
    with redirect_stdout(sys.stderr):  # suites print as they load their textures
        write(out, played)
    rewards = [moment.reward for episode in played for moment in episode]
    print(f"Wrote {out}: {len(rewards)} steps, mean return {sum(rewards) / episodes:.5g}.")
