"""Holds back Ctrl-C and SIGTERM until a run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def is_heeded(number: int) -> bool:
    """False if it is ignored, as SIGINT is in a background job, or is handled outside Python."""
    in_main = threading.current_thread() is threading.main_thread()
    return in_main and signal.getsignal(number) not in (signal.SIG_IGN, None)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect the signals in a list, and hand them to their own handlers on leaving."""
    received: list[int] = []
    numbers = filter(is_heeded, (signal.SIGINT, signal.SIGTERM))
    handlers = {x: signal.signal(x, lambda number, _: received.append(number)) for x in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for held in dict.fromkeys(received):
        signal.raise_signal(held)
