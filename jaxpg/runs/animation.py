"""Writes episodes as a GIF, in their suite's own pictures or else in jaxpg's."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from jaxpg.envs.task import Task
from jaxpg.runs import pictures
from jaxpg.runs.replay import Moment

_SUITES_SIZE, _CAPTION_HEIGHT = (400, 400), 26
_SECONDS_PER_STEP, _LEAST_SECONDS = 0.12, 0.02  # viewers slow down shorter frames

Episodes = list[list[Moment]]


def _captioned(images: Iterable[Image.Image], episodes: Episodes) -> Iterator[Image.Image]:
    totals = (enumerate(itertools.accumulate(x.reward for x in each), 1) for each in episodes)
    font = ImageFont.load_default(13)
    for image, (step, earned) in zip(images, itertools.chain(*totals), strict=True):
        ImageDraw.Draw(image).text((10, 6), f"step {step}    return {earned:.4g}", "#333333", font)
        yield image


def _save(path: Path, frames: Iterator[Image.Image], seconds: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"duration": 1000 * seconds, "loop": 0, "optimize": False}
    next(frames).save(path, "GIF", save_all=True, append_images=frames, **options)


def _write_painted(paint: pictures.Painter, path: Path, episodes: Episodes) -> None:
    seen = [moment.observation for episode in episodes for moment in episode]
    if paint is pictures.grid and not any((x > 0).any() for x in seen):
        raise ValueError("there is no picture: every observation is an empty grid")
    images, palette = (pictures.painted(paint, x) for x in seen), pictures.palette()
    frames = (
        image.quantize(palette=palette, dither=Image.Dither.NONE)
        for image in _captioned(images, episodes)
    )
    _save(path, frames, pictures.SECONDS_PER_STEP.get(paint, _SECONDS_PER_STEP))


def _framed(pixels: np.ndarray) -> Image.Image:
    picture = Image.fromarray(pixels).convert("RGBA")
    is_small = 2 * max(picture.size) <= max(_SUITES_SIZE)
    resampling = Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS
    picture = ImageOps.contain(picture, _SUITES_SIZE, resampling)
    frame = Image.new("RGB", (picture.width, picture.height + _CAPTION_HEIGHT), "white")
    frame.paste(picture, (0, _CAPTION_HEIGHT), picture)
    return frame


def _write_the_suites(task: Task, path: Path, episodes: Episodes) -> None:
    images = map(_framed, task.pictures([x.state for episode in episodes for x in episode]))
    frames = (x.quantize(method=Image.Quantize.FASTOCTREE) for x in _captioned(images, episodes))
    seconds = float(getattr(task.env, "dt", _SECONDS_PER_STEP))  # a simulator has its own
    _save(path, frames, max(seconds, _LEAST_SECONDS))


def writer(task: Task, name: str) -> Callable[[Path, Episodes], None]:
    """For the environment with this id. Raises if there is no picture of it."""
    if task.suite:
        return partial(_write_the_suites, task)
    return partial(_write_painted, pictures.painter(name, task.observation_shape))
