"""Saved times, and the steps between them."""

import math
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array

#: No run of more steps than this ends in a working day, so asking for one is a mistake.
MOST_STEPS = 2**31


def as_times(times: Any, name: str = "times") -> Array:
    """One number or a strictly increasing sequence, from 0 on, as a float64 array."""
    saved = np.atleast_1d(checks.real_array(name, times, decimal=True))
    if saved.ndim != 1 or not saved.size:
        raise ValueError(f"{name} must be one number or a flat sequence, got shape {saved.shape}.")
    if not np.isfinite(saved).all() or saved.min() < 0:
        raise ValueError(f"{name} must be finite and at least 0, where runs start, got {saved}.")
    if (np.diff(saved) <= 0).any():
        k = int(np.argmax(np.diff(saved) <= 0))
        raise ValueError(
            f"{name} must increase, but {saved[k]:g} is followed by {saved[k + 1]:g}. "
            "Sort them and drop repeats."
        )
    return saved


def iterations_at(times: Array, step: float, name: str = "step") -> Array:
    """⌊t/τ⌋ for each time, where a ratio within rounding of an integer is that integer."""
    _refuse_endless(times[-1], step, name)
    ratios = times / step
    nearest = np.round(ratios)
    whole = np.abs(ratios - nearest) <= ROUNDING * ratios
    return np.where(whole, nearest, np.floor(ratios)).astype(np.int64)


def steps_between(start: float, end: float, dt: float, name: str = "dt") -> int:
    """The fewest equal steps of at most ``dt`` that cross an interval, with no sliver."""
    _refuse_endless(end - start, dt, name)
    slack = min(ROUNDING * max(abs(start), abs(end)) / dt, 0.5)
    return max(math.ceil((end - start) / dt - slack), int(end > start))


def _refuse_endless(duration: float, step: float, name: str) -> None:
    if duration > MOST_STEPS * step:
        raise ValueError(
            f"{name}={step:g} takes {duration / step:.2g} steps to cover a time of {duration:g}, "
            f"past the limit of {MOST_STEPS:.2g}. Lengthen the step or shorten times."
        )
