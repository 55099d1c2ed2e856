"""Summaries over seeds that a few lucky or failed runs do not sway."""

import math

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarters (rounded down)."""
    ordered = np.sort(np.asarray(scores, float), axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(scores: ArrayLike) -> tuple[float, float]:
    """A 95% percentile interval for the interquartile mean. One score has none."""
    scores = np.asarray(scores, float)
    if len(scores) < 2:
        return math.nan, math.nan
    resampled = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores)))
    # Interpolating would turn the minus infinity of a diverged member into NaN.
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975], method="nearest")
    return float(low), float(high)


def carried_forward(values: np.ndarray) -> np.ndarray:
    """`values` with each NaN replaced by the last number before it along the last axis."""
    latest = np.where(np.isnan(values), 0, np.arange(values.shape[-1]))
    return np.take_along_axis(values, np.maximum.accumulate(latest, axis=-1), axis=-1)
