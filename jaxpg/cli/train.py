"""`jaxpg train`."""

from jaxpg import presets
from jaxpg.cli import driver, environments, output, process
from jaxpg.cli.arguments import Devices, Json, OptionalCount, OptionalPath, OptionalReal, Seed
from jaxpg.cli.settings import Settings, choose, options_of
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record


def train(
    env: str | None = None,
    *,
    updates: OptionalCount = None,
    seed: Seed = 0,
    out: OptionalPath = None,
    target_return: OptionalReal = None,
    episodes: OptionalCount = None,
    devices: Devices = None,
    tensorboard: bool = False,
    json: Json = False,
    settings: Settings | None = None,
) -> None:
    """Train a policy, and keep the run in a directory.

    Args:
        env: A gymnax id, SUITE/ID, or module:function for your own. Default: CartPole-v1.
        updates: How many updates to make. Default: the preset's, or 100.
        seed: Seeds the weights and all the episodes.
        out: The run's directory. Default: a new one under runs/.
        target_return: Stop once the mean return of fresh episodes reaches this.
        episodes: Fresh episodes per evaluation. Default: the preset's, or 100.
        tensorboard: Also write TensorBoard events, in the run's directory.
    """
    preset = choose(env, settings)
    driver.check_tensorboard(tensorboard)
    if out:
        RunDirectory(out).refuse_if_taken()
    mesh = process.choose_mesh(options_of(preset), asked=devices)
    algo = preset.build(mesh=mesh, **environments.env_keywords(preset))
    plan = Plan(
        updates=updates or preset.updates,
        seed=seed,
        episodes=episodes or preset.episodes,
        target_return=target_return,
        devices=1 if mesh is None else mesh.size,
        tensorboard=tensorboard,
    )
    record = Record.of(algo, plan, preset.env)
    run = RunDirectory(out or output.new_directory(f"{record.env}-{record.algo}"))
    with run.locked():
        run.refuse_if_taken()
        run.write_record(record)
        if (tuned := presets.tuned_algorithms(preset.env)) and preset.algo not in tuned:
            output.note(f"{preset.env} has tuned settings only for --algo {tuned[0]}")
        driver.carry_out(run, record, algo, json)
