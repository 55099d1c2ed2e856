"""`jaxpg bench`."""

import time
from typing import Annotated, Any

from cyclopts import Parameter

from jaxpg.cli import output, own_code, process
from jaxpg.cli.arguments import Count, Json
from jaxpg.cli.settings import Settings, choose

# Each column's title, and what its figures are multiplied by.
_COLUMNS = {
    "backend": ("back end", 1),
    "num_envs": ("environments", 1),
    "steps_per_second": ("M steps/s", 1e-6),
    "update_seconds": ("ms per update", 1e3),
    "compile_seconds": ("compile s", 1),
    "launches": ("launches", 1),
    "temporary_bytes": ("temporary MB", 1e-6),
}


def _print(result: dict[str, Any]) -> None:
    from rich.console import Console

    from jaxpg.bench import report

    settings = {name: x for name, x in result["options"].items() if name != "num_envs"}
    print(f"{result['algo']} on {result['env']}: {report.in_one_line(settings) or 'the defaults'}")
    if "card" in result:
        print(f"One update, compiled for an {result['card']} and not run.")
    else:
        if count := result["trained_updates"]:
            print(f"The policy was first trained for {count} updates.")
        print(report.in_one_line(result["machine"]))
        for name, error in result["agreement"].items():
            print(f"{name} agrees with the reference, to {error:.1g} of an update.")
    rows = [
        {_COLUMNS[key][0]: value * _COLUMNS[key][1] for key, value in row.items()}
        for row in result["results"]
    ]
    Console(width=120).print(report.as_table(rows))
    if best := result.get("best"):
        rate = f"{output.quantity(best['steps_per_second'])} steps per second"
        print(f"Best: --num-envs {best['num_envs']}, at {rate} on {best['backend']}.")


def bench(
    env: str | None = None,
    *,
    seconds: Count = 60,
    card: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: Json = False,
    settings: Settings | None = None,
) -> None:
    """Check that the back ends agree, and time each over a range of batch sizes.

    Args:
        env: A gymnax id, SUITE/ID, or module:function for your own. Default: CartPole-v1.
        seconds: About how long to take. Slower back ends stop at smaller batches to fit.
        card: Only compile, for a GPU that need not be there: A100, "RTX 4090", H100, B200 or
            "RTX 5090". Gives an update's launches and memory.
    """
    deadline, preset = time.monotonic() + seconds, choose(env, settings)
    if card is not None:
        process.use_only_the_cpu()
    process.local_devices(None)

    from jaxpg.bench import survey

    ready = own_code.with_objects(preset)
    env = preset.env if own_code.is_own(preset.env) else ready.options["env"]
    result: dict[str, Any] = {"env": env, "algo": preset.algo, "options": dict(preset.options)}
    if card is None:
        only_size = bool(settings and settings.num_envs)
        result |= survey.timings(ready, only_size, deadline, output.note)
    else:
        result |= survey.costs(ready, card, output.note)
    (output.print_json if json else _print)(result)
