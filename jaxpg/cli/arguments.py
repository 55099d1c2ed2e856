"""Types for command-line arguments, which take values as people write them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from jaxpg import checks
from jaxpg.runs.files import check_writable


def _checked(check: Callable[[str, str], Any]) -> Parameter:
    """Cyclopts's own integers would round 2.5 to 2, and its floats would let NaN in."""

    def convert(_: Any, tokens: Sequence[Token]) -> Any:
        return check("it", tokens[0].value)

    return Parameter(converter=convert)


def _seed(name: str, text: str) -> int:
    number = checks.real(name, text)
    if not (number.is_integer() and 0 <= number < 2**32):
        raise ValueError(f"{name} must be a whole number from 0 to 2**32 - 1, not {text}")
    return int(number)


def _file(*suffixes: str) -> Parameter:
    def check(name: str, text: str) -> Path:
        if (path := Path(text).expanduser()).suffix.lower() not in suffixes:
            raise ValueError(f"{name} must end in {' or '.join(suffixes)}, not {path.name!r}")
        try:
            check_writable(path)
        except OSError as error:
            raise ValueError(str(error)) from error
        return path

    return _checked(check)


_COUNT = _checked(checks.count)
_PATH = _checked(lambda _, text: Path(text).expanduser())

Count = Annotated[int, _COUNT]
OptionalCount = Annotated[int | None, _COUNT]
Whole = Annotated[int, _checked(partial(checks.count, least=0))]
OptionalReal = Annotated[float | None, _checked(checks.real)]
Seed = Annotated[int, _checked(_seed)]
RunPath = Annotated[Path, Parameter(help="A run's directory.")]
OptionalPath = Annotated[Path | None, _PATH]
ChartPath = Annotated[Path | None, _file(".png", ".svg", ".pdf", ".jpg")]
GifPath = Annotated[Path | None, _file(".gif")]
OnnxPath = Annotated[Path | None, _file(".onnx")]
Greedy = Annotated[bool, Parameter(help="Take the likeliest action, and do not sample.")]
Switch = Annotated[bool, Parameter(negative=None)]  # a file may have turned it on
EvalEvery = Annotated[
    OptionalCount, Parameter(help="Evaluate after every N updates, and log it.", metavar="N")
]
KeepBest = Annotated[
    Switch, Parameter(help="Keep the state that evaluates best, as the run best/ inside this one.")
]
EnvParams = Annotated[
    list[str] | None,
    Parameter(
        help="Change the environment's parameters.", metavar="NAME=VALUE", consume_multiple=True
    ),
]
Randomize = Annotated[
    list[str] | None,
    Parameter(
        help="Draw parameters anew for each episode, such as gravity=5,15. Or none.",
        metavar="NAME=LOW,HIGH",
        consume_multiple=True,
    ),
]
Json = Annotated[bool, Parameter(help="Print one JSON object, and nothing else, on stdout.")]
Devices = Annotated[
    OptionalCount, Parameter(help="Devices to split the batch over. Default: as many as help.")
]
