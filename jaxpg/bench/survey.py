"""What `jaxpg bench` finds out about a preset, as plain data."""

from collections.abc import Callable
from typing import Any

from jaxpg.backends import devices
from jaxpg.backends.cards import card
from jaxpg.bench import agreement, report, throughput
from jaxpg.bench.compiled import cost
from jaxpg.envs.resolve import as_task
from jaxpg.presets import Preset

Note = Callable[[str], None]


def _checked_agreement(preset: Preset, backends: list[str]) -> dict[str, float]:
    """On a few short episodes, before rounding has had time to part them."""
    steps = min(12, int(as_task(preset.options["env"], preset.options["env_params"]).max_steps))
    small: dict[str, Any] = {
        "reinforce": {"horizon": steps},
        "a2c": {"rollout_steps": 12},
        "ppo": {"rollout_steps": 12, "epochs": 1, "minibatches": 2},
    }
    others = [name for name in backends if name != "reference"]
    errors = agreement.errors(preset, others, num_envs=24, **small[preset.algo])
    for name, error in errors.items():
        if not error < agreement.TOLERANCE:
            raise ValueError(
                f"{name} differs from the reference by {error:.2g} of an update, so its speed "
                "would mean nothing"
            )
    return errors


def timings(preset: Preset, only_size: bool, deadline: float, note: Note) -> dict[str, Any]:
    """The preset's options hold its environment. With `only_size`, just its batch counts."""
    algo = preset.build()
    note(f"backend {algo.backend.name}: {algo.backend.reason}")
    others = ["xla", "reference"] if algo.options.backend == "auto" else []
    backends = list(dict.fromkeys([algo.backend.name, *others]))
    errors = _checked_agreement(preset, backends)

    sizes, least = devices.batch_sizes_to_try(devices.target()), 0
    if only_size:  # a small batch first shows which back ends have time for a large one
        least = algo.options.num_envs
        sizes = (sizes[0], least) if least > 16 * sizes[0] else (least,)
    trained = None
    if preset.algo == "reinforce":  # whose rate depends on how long the policy's episodes last
        learner = preset.build(num_envs=256) if algo.options.num_envs > 256 else algo
        trained = throughput.warmed_up(learner, preset.updates)
    measured = throughput.measure(preset.build, backends, sizes, trained, deadline, note)
    if not (rows := [row._asdict() for row in measured if row.num_envs >= least]):
        raise ValueError("nothing could be timed: give more --seconds, or fewer --num-envs")
    return {
        "machine": report.machine(),
        "trained_updates": 0 if trained is None else int(trained.updates),
        "agreement": errors,
        "results": rows,
        "best": max(rows, key=lambda row: row["steps_per_second"]),
    }


def costs(preset: Preset, name: str, note: Note) -> dict[str, Any]:
    """On the card of this name: for the preset's back end, or else with and without kernels."""
    mesh, asked, rows = card(name), preset.options.get("backend", "auto"), []
    for backend in ("fused", "xla") if asked == "auto" else (asked,):
        try:
            algo = preset.build(mesh=mesh, backend=backend)
        except ValueError as error:
            if backend != "fused" or asked == "fused":
                raise
            note(str(error))
        else:
            rows.append(
                {"backend": backend, "num_envs": algo.options.num_envs, **cost(algo)._asdict()}
            )
    return {"card": devices.name(devices.target(mesh)), "results": rows}
