"""`jaxpg resume`."""

from dataclasses import replace

from jaxpg.cli import driver, process, reopening, sweeping
from jaxpg.cli.arguments import (
    Devices,
    EvalEvery,
    Json,
    KeepBest,
    OptionalCount,
    OptionalReal,
    RunPath,
)
from jaxpg.cli.reopening import OwnCode
from jaxpg.cli.settings import options_of
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.sweep_directory import SweepDirectory


def resume(
    directory: RunPath,
    /,
    *,
    updates: OptionalCount = None,
    target_return: OptionalReal = None,
    eval_every: EvalEvery = None,
    keep_best: KeepBest = False,
    devices: Devices = None,
    json: Json = False,
    code: OwnCode | None = None,
) -> None:
    """Carry on with a saved run or sweep, exactly as if it had never stopped.

    Args:
        updates: The total to reach. Default: as planned. Giving it lifts a saved target return.
        target_return: Stop once the mean return of fresh episodes reaches this.
    """
    if (sweep := SweepDirectory(directory)).holds_sweep():
        if updates or eval_every or keep_best or target_return is not None:
            raise ValueError(f"{sweep.path} holds a sweep, which goes on only as it was planned")
        sweeping.carry_out(sweeping.reopened(sweep, code), sweep.path, devices, json)
        return
    run = RunDirectory(directory)
    record = run.read_record()
    plan, done = record.plan, max(run.checkpoints(), default=0)
    if not (updates or plan.updates):
        raise ValueError(f"{run.path} has no planned length: give --updates, the total to reach")
    if updates and updates < done:
        raise ValueError(f"--updates is the total to reach, and the run has already made {done}")
    if updates or target_return is not None:
        plan = replace(plan, updates=updates or plan.updates, target_return=target_return)
    plan = replace(
        plan, eval_every=eval_every or plan.eval_every, keep_best=keep_best or plan.keep_best
    )
    driver.check_plan(plan)
    run.check_can_keep_best(plan)
    with run.locked():
        mesh = process.choose_mesh(options_of(record.preset), asked=devices, saved=plan.devices)
        algo = reopening.to_train(record, code, mesh=mesh)
        plan = replace(plan, devices=1 if mesh is None else mesh.size)
        driver.carry_out(run, replace(record, plan=plan), algo, json)
