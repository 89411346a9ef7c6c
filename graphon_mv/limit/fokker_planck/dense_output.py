"""The limit's drift and noise at any time, for particles that follow it without acting on it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from graphon_mv.errors import EngineLimitError, TooLittleNoiseError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.fokker_planck.solve import solve
from graphon_mv.limit.matrix_layout import ranks
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.limit.request import Request
from graphon_mv.problem import Problem

#: The RMS error allowed in Γ, as a share of the box's width.
_TOLERANCE = 1e-4
#: The numbers of intervals to try, until the splines through two of them agree.
_KNOT_COUNTS = 16, 32, 128, 512, 2048


class DenseOutput:
    """The limit's drift and noise at any time up to ``horizon``, for each of the cells ``entries``.

    It solves the Fokker-Planck equation once and interpolates the moments Mₖ(t) by cubic splines.
    Their variable is √t, in which a start that leaves a wall is smooth.
    A start with blocks is solved on them, and any other on the entries' own labels.
    """

    def __init__(self, problem: Problem, entries: Cells, horizon: float) -> None:
        cells = problem.cells(entries.size if problem.initial.widths is None else None)
        self._field = MeanField(problem, cells)
        cell = cells.at(*entries.labels)
        rank, members = ranks(cell)
        #: The entries of each cell fill a row of a table, and this is the place of each.
        self._cell, self._rank = torch.from_numpy(cell), torch.from_numpy(rank)
        self._table = cells.count, int(members.max())

        def error(coarse: Any, fine: Any) -> float:
            # A spline errs at least four times less than one with half its knots.
            knots = np.unique(fine.t)
            return float(cells.norm(coarse(knots)[:, 0] - fine(knots)[:, 0]).max())

        def finer(state: Refined[Any]) -> Any:
            count = next(counts, None)
            return None if count is None else _spline(self._field, horizon, count)

        counts = iter(_KNOT_COUNTS)
        splines = refine(
            _spline(self._field, horizon, next(counts)),
            finer,
            error,
            4 * _TOLERANCE * problem.width,
        )
        if not splines.converged:
            raise EngineLimitError(
                f"times reach {horizon:g}, and the limit changes too abruptly to be followed for "
                "so long.",
                "Shorten times.",
            )
        self._spline = splines.fine

    def partials(self, t: float) -> Tensor:
        """DₖF(M(t)), of shape (features, entries)."""
        return self._field.partials(self._at(t))[:, self._cell]

    def drift(self, t: float, partials: Tensor, x: Tensor) -> Tensor:
        """The drift at values ``x`` of shape (replicas, entries), given the `partials` at t."""
        field = self._field
        drift = field.drift(partials, x[..., None])[..., 0].expand_as(x)
        return drift if field.drift.is_gradient else drift + self._of(field.added_drift, t, x)

    def sigma(self, t: float, x: Tensor) -> Tensor:
        """σ(t, x, Γ(t)), in the shape of ``x``."""
        return self._of(self._field.sigma_at, t, x)

    def _of(self, coefficient: Callable[..., Tensor], t: float, x: Tensor) -> Tensor:
        """A coefficient that takes a row of values for each cell, at the entries ``x``."""
        table = x.new_full((*self._table, len(x)), sum(self._field.problem.box) / 2)
        table[self._cell, self._rank] = x.T
        values = coefficient(t, table.flatten(1), self._at(t)[0])
        return values.reshape(table.shape)[self._cell, self._rank].T

    def _at(self, t: float) -> Tensor:
        moments = torch.from_numpy(self._spline(math.sqrt(t)))
        moments[0].clamp_(*self._field.problem.box)
        return moments


def _spline(field: MeanField, horizon: float, count: int) -> Any:
    """The moments through ``count`` + 1 equally spaced values of √t."""
    roots = np.linspace(0, math.sqrt(horizon), count + 1)
    try:
        solution = solve(field, Request(roots**2, _TOLERANCE, keeps_moments=True))
    except TooLittleNoiseError as error:
        raise TooLittleNoiseError(
            f"A coupling takes its mean field from the Fokker-Planck equation, but {error.fault}",
            "Compare in the cut norm instead, by convergence_study.",
        ) from None
    return make_interp_spline(roots, solution.fields["moments"].swapaxes(1, 2))
