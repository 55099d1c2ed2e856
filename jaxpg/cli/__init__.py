"""The `jaxpg` command. No module here imports JAX until a command runs, so help is instant."""

import os
import signal
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from jaxpg.cli import cache, output, process

# A command's module is imported only when the command is named.
_COMMANDS = {
    "train": "Train a policy, and keep the run in a directory.",
    "resume": "Carry on with a saved run.",
    "eval": "Measure a saved policy on fresh episodes.",
    "render": "Make a GIF of a saved policy playing.",
    "plot": "Draw the learning curves of saved runs.",
    "export": "Write a saved policy as an ONNX model.",
    "sweep": "Train a grid of settings and seeds as one program.",
    "bench": "Check the back ends, and time them over batch sizes.",
    "game": "Solve a zero-sum game from a table of payoffs.",
    "riddle": "Solve the ruby riddle by self-play.",
}
_FUNCTIONS = {"eval": "evaluate"}


def _read_config(*arguments: Any) -> None:
    from jaxpg.cli import config  # which `jaxpg --help` does without

    config.fill_in(*arguments)


app = App(
    name="jaxpg",
    help="Policy-gradient reinforcement learning in JAX.",
    version=lambda: version("jaxpg"),
    default_parameter=Parameter(negative=()),
    config=_read_config,
    result_action="return_int_as_exit_code_else_zero",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)
for _order, (_name, _help) in enumerate(_COMMANDS.items()):
    _function = _FUNCTIONS.get(_name, _name)
    app.command(f"jaxpg.cli.{_function}:{_function}", name=_name, help=_help, sort_key=_order)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not cache.mend(str(message)):
        output.note(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. JAXPG_TRACEBACK=1 lets errors through."""
    cache.use()
    process.collect_garbage_rarely()
    process.hide_abandoned_writes()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", cache.FAILURE)
            warnings.showwarning = _show_warning
            return app(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        return 1
    except Exception as error:
        if os.environ.get("JAXPG_TRACEBACK"):
            raise
        output.note(f"error: {output.one_line(error)}")
        return 2 if isinstance(error, CycloptsError) else 1
