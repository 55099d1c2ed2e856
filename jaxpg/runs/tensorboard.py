"""Live metrics for TensorBoard."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from jaxpg.runs.log import OPTIONAL

if TYPE_CHECKING:
    from jaxpg.runs.chunks import Chunk

_NAMES = "episode_return", "episode_length", "entropy", "grad_norm", *OPTIONAL
_POINTS_PER_CHUNK = 16  # each is slow to write, and metrics.csv has them all


@contextmanager
def writer(folder: Path, env_steps: int) -> Iterator[Callable[["Chunk"], None]]:
    """A callback that writes events, hiding any that an earlier process wrote past `env_steps`."""
    from tensorboardX import SummaryWriter

    # A file is named by its second, so a prompt resume would otherwise write over the last one.
    settings = {"purge_step": env_steps + 1, "filename_suffix": f".{time.time_ns()}"}
    with SummaryWriter(str(folder), flush_secs=2, **settings) as events:

        def write(chunk: "Chunk") -> None:
            steps = chunk.metrics["env_steps"]
            for index in range(len(steps))[:: -math.ceil(len(steps) / _POINTS_PER_CHUNK)][::-1]:
                for name in chunk.metrics.keys() & _NAMES:
                    if math.isfinite(value := float(chunk.metrics[name][index])):
                        events.add_scalar(name, value, int(steps[index]))

        yield write
