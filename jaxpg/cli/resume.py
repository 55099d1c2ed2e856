"""`jaxpg resume`."""

from dataclasses import replace

from jaxpg.cli import driver, environments, process
from jaxpg.cli.arguments import Devices, Json, OptionalCount, OptionalReal, OwnEnv, RunPath
from jaxpg.cli.settings import options_of
from jaxpg.runs.directory import RunDirectory


def resume(
    directory: RunPath,
    /,
    *,
    updates: OptionalCount = None,
    target_return: OptionalReal = None,
    env: OwnEnv = None,
    devices: Devices = None,
    json: Json = False,
) -> None:
    """Carry on with a saved run, exactly as if it had never stopped.

    Args:
        updates: The total to reach. Default: as planned. Giving it lifts a saved target return.
        target_return: Stop once the mean return of fresh episodes reaches this.
    """
    run = RunDirectory(directory)
    record = run.read_record()
    plan, done = record.plan, max(run.checkpoints(), default=0)
    driver.check_tensorboard(plan.tensorboard)
    if not (updates or plan.updates):
        raise ValueError(f"{run.path} has no planned length: give --updates, the total to reach")
    if updates and updates < done:
        raise ValueError(f"--updates is the total to reach, and the run has already made {done}")
    if updates or target_return is not None:
        plan = replace(plan, updates=updates or plan.updates, target_return=target_return)
    with run.locked():
        mesh = process.choose_mesh(options_of(record.preset), asked=devices, saved=plan.devices)
        algo = environments.rebuild(record, env, mesh=mesh)
        plan = replace(plan, devices=1 if mesh is None else mesh.size)
        driver.carry_out(run, replace(record, plan=plan), algo, json)
