"""Draws an environment from its observations, with no display."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

_WIDTH, _HEIGHT = 480, 270
_ZOOM = 2  # drawn larger and then reduced, which smooths the edges
_PAPER, _INK, _GROUND = "#FFFFFF", "#333333", "#DDDDDD"
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#999999")
_BLUE, _ORANGE, _GREEN = _COLOURS[:3]

Point = tuple[float, float]


class Canvas:
    """A picture `width` units wide, with y upward from its centre."""

    def __init__(self, width: float) -> None:
        self.image = Image.new("RGB", (_WIDTH * _ZOOM, _HEIGHT * _ZOOM), _PAPER)
        self._draw, self._scale = ImageDraw.Draw(self.image), self.image.width / width

    def _pixel(self, point: Point) -> Point:
        x, y = self.image.width / 2, self.image.height / 2
        return x + point[0] * self._scale, y - point[1] * self._scale

    def line(self, points: Iterable[Point], width: float, colour: str) -> None:
        self._draw.line(list(map(self._pixel, points)), colour, round(width * self._scale))

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        self._draw.circle(self._pixel(centre), radius * self._scale, colour)

    def rod(self, start: Point, angle: float, colour: str) -> Point:
        """One unit long, clockwise from upright. Returns its far end."""
        end = start[0] + math.sin(angle), start[1] + math.cos(angle)
        self.line([start, end], 0.09, colour)
        self.disc(end, 0.045, colour)
        self.disc(start, 0.06, _INK)
        return end


def _cart_pole(seen: np.ndarray) -> Canvas:
    canvas, (x, _, angle, _) = Canvas(5.2), seen
    canvas.line([(-2.4, -0.73), (2.4, -0.73)], 0.04, _GROUND)
    canvas.line([(x - 0.3, -0.5), (x + 0.3, -0.5)], 0.24, _BLUE)
    for side in (-0.18, 0.18):
        canvas.disc((x + side, -0.63), 0.08, _INK)
    canvas.rod((x, -0.42), angle, _ORANGE)
    return canvas


def _pendulum(seen: np.ndarray) -> Canvas:
    canvas = Canvas(4.4)
    canvas.rod((0, 0), -math.atan2(seen[1], seen[0]), _ORANGE)
    return canvas


def _acrobot(seen: np.ndarray) -> Canvas:
    canvas, first = Canvas(7.8), math.pi - math.atan2(seen[1], seen[0])
    canvas.line([(-2.5, 1), (2.5, 1)], 0.04, _GROUND)
    canvas.rod(canvas.rod((0, 0), first, _BLUE), first - math.atan2(seen[3], seen[2]), _ORANGE)
    return canvas


def _mountain_car(seen: np.ndarray) -> Canvas:
    def hill(x: float, above: float = 0) -> Point:
        return x + 0.3, 0.3 * math.sin(3 * x) - 0.08 + above

    canvas = Canvas(2.0)
    canvas.line(map(hill, np.linspace(-1.2, 0.6, 60)), 0.012, _INK)
    canvas.line([hill(0.5), hill(0.5, 0.15)], 0.015, _GREEN)
    canvas.disc(hill(seen[0], 0.05), 0.045, _BLUE)
    return canvas


def grid(seen: np.ndarray) -> Canvas:
    """Each channel of a grid in its own colour."""
    cells = np.atleast_3d(seen) > 0
    colours = np.array([ImageColor.getrgb(x) for x in (_GROUND, *_COLOURS * 2)], np.uint8)
    top = (cells * (1 + np.arange(cells.shape[2]) % 16)).max(2)
    canvas, side = Canvas(1), (_HEIGHT - 30) * _ZOOM // max(top.shape)
    board = Image.fromarray(colours[top].repeat(side, 0).repeat(side, 1))
    canvas.image.paste(board, ((canvas.image.width - board.width) // 2, 26 * _ZOOM))
    return canvas


Painter = Callable[[np.ndarray], Canvas]

_PAINTERS = {
    "CartPole-v1": _cart_pole,
    "Pendulum-v1": _pendulum,
    "Acrobot-v1": _acrobot,
    "MountainCar-v0": _mountain_car,
    "MountainCarContinuous-v0": _mountain_car,
}
SECONDS_PER_STEP: dict[Painter, float] = {
    _cart_pole: 0.02,
    _pendulum: 0.05,
    _acrobot: 0.07,
    _mountain_car: 0.03,
}


def painter(name: str, observation: Any) -> Painter:
    """How to draw the environment with this id, given the shape of its observations."""
    shape = getattr(observation, "shape", ())
    if name in _PAINTERS:
        return _PAINTERS[name]
    if len(shape) in (2, 3) and 1 < min(shape[:2]) <= max(shape[:2]) <= _HEIGHT:
        return grid
    raise ValueError(
        f"there is no picture for {name}: jaxpg draws the five classic-control environments, "
        "any whose observation is a grid, and those of the suites"
    )


def palette() -> Image.Image:
    """Every colour in five strengths. One fixed palette is quick, and does not flicker."""
    colours = np.array([ImageColor.getrgb(x) for x in (_INK, _GROUND, *_COLOURS)])
    tints = 255 + np.linspace(0, 1, 5)[:, None, None] * (colours - 255)
    image = Image.new("P", (1, 1))
    image.putpalette(tints.round().astype(np.uint8).tobytes())
    return image


def painted(paint: Painter, seen: np.ndarray) -> Image.Image:
    return paint(seen).image.reduce(_ZOOM)
