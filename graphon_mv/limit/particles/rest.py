"""Telling when a run is at rest, so that it can skip the time that is left."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.stepping.particle_loop import LOCAL_TIME_LO, MEAN, VARIANCE

#: A window ends when the time has grown by this factor and it holds this many looks. Longer
#: windows average more noise away, and shorter ones leave the transient behind sooner.
_GROWTH, _FEWEST_LOOKS = 1.3, 12
#: The share of the tolerance that the skipped time may cost.
_SHARE = 1 / 4
#: Changes below this share of the box's width are rounding.
_ROUNDING = 1e-12


class _Window(NamedTuple):
    """The mean and the standard deviation of each cell over a stretch: shape (2, cells)."""

    start: float
    middle: float
    average: Array
    #: The variance of the replicas' averages over the stretch, and that of single looks.
    between: Array
    scatter: Array
    #: The variance in time of the replicas' mean, and the part of it that their noise explains.
    together: Array
    apart: Array
    #: The rows' local times at the start.
    local_times: Tensor


class RestWatch:
    """Compares each cell's mean and spread over two windows of time, from now on to ``until``.

    The run is at rest if no cell changed by more than its own fluctuations, and if the change,
    kept up to the end, would cost only a share of ``tolerance``. A cell whose fluctuations average
    out within a window forgets a displacement as quickly, so its noise is not held against it.

    Attributes
    ----------
    error : float or None
        Once at rest, what skipping to ``until`` may cost, as a share of the box's width.
    """

    def __init__(
        self, system: ParticleSystem, table: SlopeTable | None, until: float, tolerance: float
    ) -> None:
        self._system, self._table, self._tolerance = system, table, tolerance
        self._since, self.until = system.time, until
        self._previous: _Window | None = None
        self.error: float | None = None
        self._open_window()

    def _open_window(self) -> None:
        self._opened, self._looks = self._system.time, 0
        state = self._state()
        self._origin = state.mean(axis=1, keepdims=True)  # Deviations keep their digits.
        self._sums, self._squares = np.zeros_like(state), np.zeros_like(state)
        self._together = np.zeros_like(state[:, 0])
        self._local_times = self._system.particles.summary[LOCAL_TIME_LO:].clone()

    def look(self, sigma: float) -> None:
        """Note the present state. ``sigma`` is σ, unless that reads the entry."""
        system = self._system
        now = self._state() - self._origin
        self._looks += 1
        self._sums += now
        self._squares += now**2
        self._together += now.mean(axis=1) ** 2
        age = system.time - self._since
        if self._looks < _FEWEST_LOOKS or age <= _GROWTH * (self._opened - self._since):
            return
        previous, self._previous = self._previous, self._window()
        error = math.inf if previous is None else self._drift(previous, self._previous)
        if error <= _SHARE * self._tolerance and not (
            self._table is not None
            and self._table.has_rare_crossings(system.partials[:, 0].cpu().numpy(), sigma)
        ):
            assert previous is not None
            gained = system.particles.summary[LOCAL_TIME_LO:] - previous.local_times
            self.error, self._rates = error, gained / (system.time - previous.start)
        else:
            self._open_window()

    def skip_to(self, end: float) -> None:
        """Let the time pass. The local times grow as they did in the two windows."""
        system = self._system
        system.particles.summary[LOCAL_TIME_LO:] += self._rates * (end - system.time)
        system.time = end

    def _state(self) -> Array:
        summary = self._system.particles.summary.cpu().numpy()
        state = np.array([summary[MEAN], np.sqrt(summary[VARIANCE])])
        return state.reshape(2, *self._system.shape[:2])

    def _window(self) -> _Window:
        averages = self._sums / self._looks
        scatter = self._squares.mean(axis=1) / self._looks - averages.mean(axis=1) ** 2
        middle, average = (self._opened + self._system.time) / 2, self._origin + averages
        together = self._together / self._looks - averages.mean(axis=1) ** 2
        apart = (scatter - together) / (self._system.shape[0] - 1)
        statistics = average.mean(axis=1), averages.var(axis=1, ddof=1), scatter, together, apart
        return _Window(self._opened, middle, *statistics, self._local_times)

    def _drift(self, early: _Window, late: _Window) -> float:
        """The change between two windows, carried on to the end. ∞ if the state is moving."""
        system, squares = self._system, (late.average - early.average) ** 2
        # A state that is leaving an unstable one moves little, but far more than it fluctuates.
        if (squares > 4 * np.minimum(early.scatter, late.scatter).clip(0) + _ROUNDING**2).any():
            return math.inf
        if not system.field.drift.is_gradient:
            # Γ can then go round a cycle, whose averages agree. All replicas go round it together.
            swing = system.field.cells.norm_from_squares(late.together - 2 * late.apart).max()
            if swing > _SHARE * self._tolerance:
                return math.inf
        noise = (early.between + late.between) / system.shape[0]
        forgets = late.between < late.scatter / 4
        parts = np.array([forgets * (squares - 2 * noise), ~forgets * (squares + noise)])
        change = system.field.cells.norm_from_squares(parts).sum(axis=0).max()
        return float(change) * (self.until - system.time) / (late.middle - early.middle)
