"""What the coefficients do in time: where a step must stop, and the integral of σ² over a step."""

import math
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient, Reads
from graphon_mv.errors import EngineLimitError
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.pieces import SLIVER, Function, Piece, pieces_of
from graphon_mv.limit.request import Request
from graphon_mv.limit.time_scan import SCAN, TimeScan

#: A σ that reads Γ is scanned in this many stretches, each with the Γ at its start.
_STRETCHES = 16
#: Exact for the polynomial of a piece.
_NODES, _WEIGHTS = legendre.leggauss(5)
#: The shares of a step at which Gauss's rule with two nodes, of fourth order, reads a function.
GAUSS_SHARES = 0.5 - 12**-0.5, 0.5 + 12**-0.5


class Schedule:
    """The *breaks* of σ: its jumps and kinks, and enough other times to resolve it between them.

    Between two breaks σ² is, for a fixed Γ, a polynomial of degree 8 to six digits. What σ does
    because Γ moves is left to the engine's step controller. Functions of (t, x, gamma) add theirs.
    """

    def __init__(self, times: Array, known: dict[Any, Any] | None = None) -> None:
        self._horizon = float(times[-1])
        self._times = np.union1d(self._horizon * SCAN, times)
        self._pieces: list[Piece] = []
        self._ends: list[float] = []
        #: What the call has found out already.
        self._known: dict[Any, tuple[list[float], Array]] = {} if known is None else known
        #: Whether σ is one number at each time, whatever Γ is. It is known after `next_break`.
        self.is_tabulated = False

    @staticmethod
    def of(field: MeanField, request: Request) -> "Schedule":
        """The schedule that all runs of one call share, on whatever cells."""
        key = field.problem.diffusion, float(request.times[-1])
        if key not in request.schedules:
            request.schedules[key] = Schedule(request.times, request.schedules)
        schedule: Schedule = request.schedules[key]
        return schedule

    def next_break(self, field: MeanField, t: float, gamma: Tensor) -> float:
        """The time that a step from t must not cross, or ∞. ``gamma`` is Γ(t), packed."""
        if t >= self._horizon:
            return math.inf
        # A break within rounding of t, such as a jump at a saved time, counts as passed.
        t *= 1 + 4 * SLIVER
        problem = field.problem
        if problem.diffusion.depends_on_time and not problem.diffusion.depends_on_entry:
            while not self._ends or self._ends[-1] <= t < self._horizon:
                self._scan(field, gamma)
        lists = self._ends, *map(self.ends_for, problem.coefficients)
        end = min(
            (ends[k] for ends in lists if (k := bisect_right(ends, t)) < len(ends)), default=t
        )
        return end if t < end < self._horizon else math.inf

    def ends_for(self, coefficient: Coefficient) -> list[float]:
        """The ends of the pieces of a function of (t, x, gamma), the horizon last."""
        return self._scanned(coefficient)[0]

    def is_steady(self, field: MeanField, start: float, end: float) -> bool:
        """Whether no function of (t, x, gamma) changes by itself, in a step between breaks."""
        return all(self._is_steady(each, start, end) for each in field.problem.coefficients)

    def reads(self, function: Coefficient, start: float, end: float) -> Reads:
        """What one of them reads there. On a smooth piece, one time tells for the graphon."""
        is_steady = self._is_steady(function, start, end)
        return Reads(not is_steady, function.reads_graphon((start + end) / 2))

    @staticmethod
    def within(start: float, end: float, share: float) -> float:
        """The time at ``share`` of a step, moved just off its ends to the step's side of a jump."""
        margin = min(8 * SLIVER * start + SLIVER**2 * end, (end - start) / 2)
        latest = end - min(8 * SLIVER * end, (end - start) / 2)
        return min(max(start + share * (end - start), start + margin), latest)

    def mean_square(self, field: MeanField, start: float, end: float, gamma: Tensor) -> Tensor:
        """The mean of σ(t, ``gamma``)² over a step that crosses no break, in ``gamma``'s shape."""
        if (constant := field.problem.diffusion.constant) is not None:
            return torch.full_like(gamma, constant**2)
        if self.is_tabulated:
            return torch.full_like(gamma, self.tabulated_mean_square(start, end))
        if self._pieces and len(self._piece_at((start + end) / 2).series) == 1:
            return field.sigma((start + end) / 2, gamma).square()
        early, late = (field.sigma(start + (end - start) * at, gamma) for at in GAUSS_SHARES)
        return (early.square() + late.square()) / 2

    def tabulated_mean_square(self, start: float, end: float) -> float:
        """`mean_square` as a number, for a schedule that `is_tabulated`. It does not call σ."""
        piece = self._piece_at((start + end) / 2)
        if len(piece.series) == 1:
            return float(piece.series[0])
        shifted = start + end - piece.start - piece.end + (end - start) * _NODES
        values = chebyshev.chebval(shifted / (piece.end - piece.start), piece.series)
        return max(float(values @ _WEIGHTS) / 2, 0)

    def is_constant(self, start: float, end: float) -> bool:
        """Whether σ is known to be one number throughout a step that crosses no break."""
        return self.is_tabulated and len(self._piece_at((start + end) / 2).series) == 1

    def silences(self) -> list[tuple[float, float]]:
        """The intervals of time on which σ is known to be 0."""
        return [(a, b) for a, b, series in self._pieces if self.is_tabulated and not series.any()]

    def _is_steady(self, coefficient: Coefficient, start: float, end: float) -> bool:
        ends, steady = self._scanned(coefficient)
        return bool(steady[bisect_left(ends, (start + end) / 2)])

    def _piece_at(self, t: float) -> Piece:
        return self._pieces[min(bisect_right(self._ends, t), len(self._ends) - 1)]

    def _scanned(self, coefficient: Coefficient) -> tuple[list[float], Array]:
        """`ends_for`, and whether the function is steady on each piece."""
        if not (coefficient.reads_time and self._horizon):
            return [self._horizon], np.ones(1, dtype=bool)
        if (key := (coefficient, self._horizon)) not in self._known:
            scan = TimeScan(coefficient, coefficient.small_graphons()[0])
            pieces = self._pieces_of(scan, 0, self._horizon, coefficient.name)
            edges = np.array([0, *(piece.end for piece in pieces)])
            inside = edges[:-1] * (1 + 4 * SLIVER), edges[1:] * (1 - 4 * SLIVER)
            self._known[key] = edges[1:].tolist(), scan.is_steady(*inside)
        return self._known[key]

    def _scan(self, field: MeanField, gamma: Tensor) -> None:
        diffusion, start = field.problem.diffusion, self._ends[-1] if self._ends else 0.0
        if not start and diffusion.without_graphon(0) is not None:
            squares, values = TimeScan(diffusion, None), None
            with suppress(Exception):
                values = squares(self._times)
            if values is not None and (values >= 0).all() and np.isfinite(values).all():
                self._pieces = pieces_of(squares, 0, self._horizon, self._times, "sigma", values)
                self.is_tabulated = True
        if not self.is_tabulated:
            end = self._horizon * min(
                (round(start / self._horizon * _STRETCHES) + 1) / _STRETCHES, 1
            )
            self._pieces += self._pieces_with_graphon(field, gamma, start, end)
        self._ends = [piece.end for piece in self._pieces]

    def _pieces_with_graphon(
        self, field: MeanField, gamma: Tensor, start: float, end: float
    ) -> list[Piece]:
        cells, diffusion = field.cells, field.problem.diffusion
        packed = gamma.reshape(-1, cells.count)[0].double()
        if diffusion.without_graphon(start) is None:
            blocks = equal_refinement(cells.blocks.widths, "sigma")
        else:  # It reads gamma only later, or is at fault later. The run will find out which.
            blocks = np.arange(cells.blocks.size)
        kernel = packed[torch.from_numpy(cells.index[np.ix_(blocks, blocks)]).to(packed.device)]
        return self._pieces_of(TimeScan(diffusion, kernel), start, end, "sigma")

    def _pieces_of(self, squares: Function, start: float, end: float, name: str) -> list[Piece]:
        times = self._times[(start <= self._times) & (self._times <= end)]
        try:
            return pieces_of(
                lambda t: np.nan_to_num(squares(t), posinf=0, neginf=0), start, end, times, name
            )
        except EngineLimitError:
            raise
        except Exception:  # The run's own call of it will say what is wrong with it, and when.
            return [Piece(start, end, np.zeros(2))]
