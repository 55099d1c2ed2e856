"""`jaxpg render`."""

from types import SimpleNamespace
from typing import Any

from jaxpg.cli import environments
from jaxpg.cli.arguments import Count, GifPath, Greedy, OwnEnv, RunPath, Seed
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.files import check_writable


def render(
    directory: RunPath,
    /,
    *,
    out: GifPath = None,
    episodes: Count = 1,
    greedy: Greedy = False,
    seed: Seed = 0,
    env: OwnEnv = None,
) -> None:
    """Make a GIF of a saved policy playing.

    Args:
        out: The file to write. Default: episode.gif in the run's directory.
        episodes: How many to show, one after another.
        seed: Seeds them.
    """
    run = RunDirectory(directory)
    record = run.read_record()
    check_writable(out := out or run.path / "episode.gif")
    algo = environments.rebuild_to_play(record, env)

    import jax

    from jaxpg import rollout
    from jaxpg.envs.resolve import as_task
    from jaxpg.runs import pictures, saving

    task = as_task(algo.env, algo.env_params)
    name = getattr(algo.env, "name", record.env) if env else record.env
    paint = pictures.painter(name, task.observation_shape)
    state, policy = saving.restore(run, algo), SimpleNamespace(apply=algo.distribution)
    backend = "reference" if algo.backend.name == "reference" else "auto"

    @jax.jit
    def play(state: Any, key: jax.Array) -> rollout.Trajectory:
        return rollout.episodes(task, policy, state, key, episodes, greedy=greedy, backend=backend)

    played = jax.device_get(play(state, jax.random.key(seed)))
    shown = [
        (played.observation[:length, i], played.reward[:length, i])
        for i, length in enumerate(played.mask.sum(0))
    ]
    pictures.write_gif(out, paint, shown)
    print(f"Wrote {out}: {played.mask.sum()} steps, mean return {played.reward.sum(0).mean():.5g}.")
