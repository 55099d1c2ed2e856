"""Which convolutions the built-in network puts in front of a picture or a grid."""

from collections.abc import Iterator
from typing import Any

_LAST_WINDOW = 3
# While a picture's shorter side is at least this, a layer with this window and stride shrinks it.
_SHRINKING = (48, 8, 4), (16, 4, 2)


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether it is (height, width) or (height, width, channels), and holds a window."""
    return len(shape) in (2, 3) and min(shape[:2]) >= _LAST_WINDOW


def layers(sides: tuple[int, ...], channels: int) -> Iterator[dict[str, Any]]:
    """The keywords of each `nn.Conv`. Those after the first have twice the `channels`."""
    features = channels
    for least, window, stride in _SHRINKING:
        while min(sides) >= least:
            # Just enough that the stride leaves out no row or column.
            padding = [(0, (window - side) % stride) for side in sides]
            shape = {"kernel_size": (window, window), "strides": stride, "padding": padding}
            yield {"features": features} | shape
            sides, features = tuple(1 - (window - side) // stride for side in sides), 2 * channels
    yield {"features": features, "kernel_size": (_LAST_WINDOW, _LAST_WINDOW), "padding": "VALID"}
