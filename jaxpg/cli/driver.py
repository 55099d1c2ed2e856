"""What `train` and `resume` share: carrying out a run's plan, and reporting on it."""

import shlex
import signal
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING

from jaxpg.cli import output, progress
from jaxpg.runs import signals, tensorboard
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Record

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm


def check_tensorboard(wanted: bool) -> None:
    if wanted and not find_spec("tensorboardX"):
        raise ValueError("--tensorboard needs its extra: pip install tensorboardX")


def _command(name: str, run: RunDirectory, record: Record) -> str:
    env = ["--env", record.env] if "env" in record.own and name != "plot" else []
    return shlex.join(["jaxpg", name, str(run.path), *env])


def carry_out(run: RunDirectory, record: Record, algo: "Algorithm", json: bool) -> None:
    """Train `run`, which must be locked, from its last checkpoint or else from its seed."""
    import jax

    from jaxpg.runs import saving
    from jaxpg.runs.training import Callback, Trainer

    plan, started = record.plan, time.perf_counter()
    # The slowest program compiles first, so that all the rest overlaps with it.
    trainer = Trainer(algo, saving.shapes(algo), plan)
    if run.checkpoints() or plan.seed is None:
        state = saving.restore(run, algo)
    else:
        state = algo.init(jax.random.key(plan.seed))
    trainer.start_compiling_evaluation()
    done, steps = int(state.updates), int(state.env_steps)
    run.discard_after(done)
    run.write_record(record)
    output.note("{} on {}, {} backend: {}".format(record.algo, record.env, *algo.backend))

    with ExitStack() as stack:
        if signals.is_heeded(signal.SIGTERM):
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        show = stack.enter_context(progress.display("update", done, plan.updates or done))
        meter = progress.Meter(show, steps)
        callbacks: list[Callback] = [meter]
        if plan.tensorboard:
            callbacks += [stack.enter_context(tensorboard.writer(run.path / "tensorboard", steps))]
        try:
            state = trainer.train(state, run, callbacks)
        except (KeyboardInterrupt, SystemExit):
            output.note(f"stopped and saved; carry on with: {_command('resume', run, record)}")
            raise

    result = {
        "run": run.path,
        "env": record.env,
        "algo": record.algo,
        "backend": algo.backend.name,
        "devices": 1 if algo.options.mesh is None else algo.options.mesh.size,
        "updates": int(state.updates),
        "skipped": meter.skipped,
        "env_steps": meter.env_steps,
        "seconds": trainer.seconds,
        "steps_per_second": meter.env_steps / trainer.seconds if trainer.seconds else None,
        "mean_return": trainer.mean_return(state),
        "episodes": plan.episodes,
        "setup_seconds": time.perf_counter() - started - meter.seconds,
    }
    if json:
        output.print_json(result)
        return
    print(f"Mean return {result['mean_return']:.5g} over {plan.episodes} fresh episodes.")
    print(
        f"{result['updates']} updates and {output.quantity(meter.env_steps)} steps "
        f"in {trainer.seconds:.3g} s of training. Saved in {run.path}. Next:"
    )
    for name in ("eval", "render", "plot"):
        print(f"  {_command(name, run, record)}")
    print(f"  {_command('resume', run, record)} --updates {2 * int(state.updates)}")
