"""Saved times, and the steps between them."""

import math
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.errors import CALL_FAILURES, CallError

#: No run of more steps than this ends in a working day, so asking for one is a mistake.
MOST_STEPS = 2**31
#: A schedule's steps are stored, with their sums, and this many take 1 GB.
_MOST_SCHEDULED = 2**26
#: After this many, which take a few hundredths of a second, a schedule is sampled far ahead.
_LOOK_AHEAD_AT = 2**16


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


class Clock:
    """The steps τₖ of a run up to ``horizon``, for one ``step`` or a schedule ``step(k)``.

    Iterate k is at the time τ₀ + … + τₖ₋₁. A clock is itself a schedule, which pickles.

    Attributes
    ----------
    constant : float or None
        τ, if it is one number.
    shortest : float
    """

    def __init__(self, step: Any, horizon: float, name: str = "step") -> None:
        self.constant = None if callable(step) else checks.positive(name, step)
        if self.constant is not None:
            _refuse_endless(horizon, self.constant, name)
        self._steps = np.array([self.constant]) if self.constant else _listed(step, horizon, name)
        self._times = np.append(0, self._steps.cumsum())
        self.shortest = float(self._steps.min())

    def __float__(self) -> float:
        """The mean over time of the step in use: Στₖ²/Στₖ."""
        return self.constant or float(self._steps @ self._steps / self._times[-1])

    def __call__(self, k: int) -> float:
        return self.constant or float(self._steps[k])

    def iterations(self, times: Array) -> Array:
        """The last iterate at or before each time, up to rounding."""
        if self.constant:
            return iterations_at(times, self.constant)
        places = np.interp(times, self._times, np.arange(len(self._times)))
        nearest = np.round(places).astype(np.int64)
        return nearest - (self._times[nearest] > times * (1 + ROUNDING))

    def times(self, iterations: Array) -> Array:
        """The time of each iterate."""
        return iterations * self.constant if self.constant else self._times[iterations]

    def steps(self, first: int, stop: int) -> Iterable[tuple[float, float]]:
        """The time and the length of each of these steps."""
        if tau := self.constant:
            return [(k * tau, tau) for k in range(first, stop)]
        return zip(self._times[first:stop].tolist(), self._steps[first:stop].tolist(), strict=True)


def _listed(step: Callable[[int], Any], horizon: float, name: str) -> Array:
    """A schedule's steps until they reach ``horizon``, and at least one."""
    steps, elapsed = array("d"), 0.0
    while elapsed < horizon * (1 - ROUNDING) or not steps:
        k = len(steps)
        try:
            tau = step(k)
        except (ArithmeticError, *CALL_FAILURES) as error:
            expected = f"a number, or give τ for k = 0, 1, … until t = {horizon:g}"
            raise CallError.of(name, expected, error, f"at k = {k} it") from error
        if not (isinstance(tau, float) and 0 < tau < math.inf):
            tau = checks.positive(f"{name}({k})", tau)
        falls_short = k == _LOOK_AHEAD_AT and elapsed + _sum_ahead(step, k) < horizon
        if falls_short or k == _MOST_SCHEDULED or elapsed + tau == elapsed:
            raise ValueError(
                f"{name} adds up to {elapsed:.4g} by k = {k:,}, and does not reach t = {horizon:g} "
                f"within {_MOST_SCHEDULED:.2g} steps. Let it fall more slowly, or shorten times."
            )
        steps.append(tau)
        elapsed += tau
    return np.array(steps)


def _sum_ahead(step: Callable[[int], Any], first: int) -> float:
    """An upper bound on the sum of a schedule from ``first`` on, if it is monotone."""
    with suppress(LookupError):  # It may be a table.
        ks = np.geomspace(first, _MOST_SCHEDULED, 512).astype(int)
        taus = np.array([float(step(k)) for k in ks.tolist()])
        return float(np.maximum(taus[:-1], taus[1:]) @ np.diff(ks))
    return math.inf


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
