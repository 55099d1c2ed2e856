"""`jaxpg train`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxpg import presets
from jaxpg.cli import driver, output, own_code, process
from jaxpg.cli.arguments import (
    Devices,
    EvalEvery,
    Json,
    KeepBest,
    OptionalCount,
    OptionalPath,
    OptionalReal,
    Seed,
    Switch,
)
from jaxpg.cli.config import ConfigPath, saved_run
from jaxpg.cli.settings import Settings, choose, options_of
from jaxpg.runs import files
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm
    from jaxpg.algorithms.state import State


def _learned(source: RunDirectory, algo: "Algorithm") -> "State":
    from jaxpg.runs import saving

    is_same_kind = ("critic" in source.read_record().own) == (algo.options.critic is not None)
    others = ["reward_stats", "critic_params"] if is_same_kind else ["reward_stats"]
    try:
        return saving.restore_learned(source, algo, *others)
    except ValueError as error:
        raise ValueError(f"cannot start from {source.path}: {error}") from error


def _warn_if_no_repeat(earlier: Plan, plan: Plan) -> None:
    if earlier.seed is None:
        output.note(f"warning: that run does not record its seed, so this one has {plan.seed}")
    if earlier.start_from == plan.start_from and earlier.start_update != plan.start_update:
        output.note(f"warning: {plan.start_from} has been trained on since that run began")


def train(
    env: str | None = None,
    *,
    config: ConfigPath = None,
    start_from: OptionalPath = None,
    updates: OptionalCount = None,
    seed: Seed = 0,
    out: OptionalPath = None,
    target_return: OptionalReal = None,
    eval_every: EvalEvery = None,
    keep_best: KeepBest = False,
    episodes: OptionalCount = None,
    devices: Devices = None,
    tensorboard: Switch = False,
    json: Json = False,
    settings: Settings | None = None,
) -> None:
    """Train a policy, and keep the run in a directory.

    Args:
        env: A gymnax id, SUITE/ID, or module:function for your own. Default: CartPole-v1.
        start_from: A run whose weights and statistics to begin with. Its settings are the defaults.
        updates: How many updates to make. Default: the preset's, or 100.
        seed: Seeds the weights and all the episodes.
        out: The run's directory. Default: a new one under runs/.
        target_return: Stop once the mean return of fresh episodes reaches this.
        episodes: Fresh episodes per evaluation. Default: the preset's, or 100.
        tensorboard: Also write TensorBoard events, in the run's directory.
    """
    source = RunDirectory(start_from) if start_from else None
    repeated = saved_run(config)
    preset = choose(env, settings, repeated, source.read_record() if source else None)
    plan = Plan(
        updates=updates or preset.updates,
        seed=seed,
        episodes=episodes or preset.episodes,
        target_return=target_return,
        tensorboard=tensorboard,
        eval_every=eval_every,
        keep_best=keep_best,
    )
    driver.check_plan(plan)
    if out:
        RunDirectory(out).refuse_if_taken()
        RunDirectory(out).check_can_keep_best(plan)
    files.check_can_write_in(out or output.RUNS)
    saved = repeated.plan.devices if repeated else None
    mesh = process.choose_mesh(options_of(preset), devices, saved)
    algo = own_code.with_objects(preset).build(mesh=mesh)
    plan = replace(plan, devices=1 if mesh is None else mesh.size)
    learned = None
    if source:
        learned, where = _learned(source, algo), str(source.path.resolve())
        plan = replace(plan, start_from=where, start_update=int(learned.updates))
    if repeated:
        _warn_if_no_repeat(repeated.plan, plan)
    record = Record.of(algo, plan, own_code.names_in(preset))
    run = RunDirectory(out or output.new_directory(f"{record.env}-{record.algo}"))
    with run.locked():
        run.refuse_if_taken()
        run.write_record(record)
        if (tuned := presets.tuned_algorithms(preset.env)) and preset.algo not in tuned:
            output.note(f"{preset.env} has tuned settings only for --algo {tuned[0]}")
        driver.carry_out(run, record, algo, json, learned)
