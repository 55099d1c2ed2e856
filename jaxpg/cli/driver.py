"""What `train` and `resume` share: carrying out a run's plan, and reporting on it."""

import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from jaxpg.cli import output, progress
from jaxpg.runs import signals, tensorboard
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

if TYPE_CHECKING:
    from jaxpg.algorithms.algorithm import Algorithm
    from jaxpg.algorithms.state import State


def check_plan(plan: Plan) -> None:
    if plan.tensorboard and not find_spec("tensorboardX"):
        raise ValueError("--tensorboard needs its extra: pip install tensorboardX")
    if plan.eval_every and plan.updates and plan.eval_every > plan.updates:
        output.note(f"warning: the run ends before its first evaluation, at {plan.eval_every}")


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """It then unwinds the stack, as Ctrl-C does."""
    with ExitStack() as stack:
        if signals.is_heeded(signal.SIGTERM):
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


def command(name: str, directory: Path, own_names: Mapping[str, str]) -> str:
    """To be typed next."""
    unneeded = {"plot": own_names, "resume": ()}.get(name, ["critic"])
    flags = [word for x in own_names if x not in unneeded for word in (f"--{x}", own_names[x])]
    return shlex.join(["jaxpg", name, str(directory), *flags])


def carry_out(
    run: RunDirectory, record: Record, algo: "Algorithm", json: bool, learned: "State | None" = None
) -> None:
    """Train `run`, which must be locked: from its last checkpoint, or its seed and `learned`."""
    import jax

    from jaxpg.runs import saving
    from jaxpg.runs.training import Callback, Trainer

    plan, started = record.plan, time.perf_counter()
    # The slowest program compiles first, so that all the rest overlaps with it.
    trainer = Trainer(algo, saving.shapes(algo), plan)
    if run.checkpoints() or plan.seed is None or (plan.start_from and learned is None):
        state = saving.restore(run, algo)
    else:
        state = algo.init(jax.random.key(plan.seed), start_from=learned)
    trainer.start_compiling_evaluation()
    done, steps = int(state.updates), int(state.env_steps)
    run.discard_after(done)
    run.write_record(record)
    output.note("{} on {}, {} backend: {}".format(record.algo, record.env, *algo.backend))

    resume = command("resume", run.path, record.names)
    with stopping_on_sigterm(), ExitStack() as stack:
        show = stack.enter_context(progress.display("update", done, plan.updates or done))
        meter = progress.Meter(show, steps)
        callbacks: list[Callback] = [meter]
        if plan.tensorboard:
            callbacks += [stack.enter_context(tensorboard.writer(run.path / "tensorboard", steps))]
        try:
            state = trainer.train(state, run, callbacks)
        except (KeyboardInterrupt, SystemExit):
            output.note(f"stopped and saved; carry on with: {resume}")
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
    if best := trainer.best:
        result["best"] = {
            "run": best.run.path,
            "updates": best.updates,
            "mean_return": best.mean_return,
        }
    if json:
        output.print_json(result)
        return
    print(f"Mean return {result['mean_return']:.5g} over {plan.episodes} fresh episodes.")
    if best and best.updates:
        print(
            f"The best was {best.mean_return:.5g}, at update {best.updates}: see {best.run.path}."
        )
    print(
        f"{result['updates']} updates and {output.quantity(meter.env_steps)} steps "
        f"in {trainer.seconds:.3g} s of training. Saved in {run.path}. Next:"
    )
    for name in ("eval", "render", "plot"):
        print(f"  {command(name, run.path, record.names)}")
    print(f"  {resume} --updates {2 * int(state.updates)}")
