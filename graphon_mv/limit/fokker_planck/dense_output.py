"""The limit's drift and noise at any time, for particles that follow it without acting on it."""

import math

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.deterministic.cell_classes import Lumps
from graphon_mv.limit.deterministic.error_control import refine
from graphon_mv.limit.fokker_planck.boundary_layers import TooLittleNoise
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.solve import solve_fokker_planck
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem

#: The RMS error allowed in Γ, as a share of the box's width.
_TOLERANCE = 1e-4
_KNOT_COUNTS = 32, 128, 512, 2048


class History:
    """The moments Mₖ(t) from the Fokker-Planck equation, as splines in √t, read at ``entries``.

    A start with blocks is solved on them, and any other on the entries' own labels.
    """

    def __init__(self, problem: Problem, entries: Cells, horizon: float) -> None:
        cells = problem.cells(entries.size if problem.initial.widths is None else None)
        require_density(problem, horizon, cells.size if problem.initial.widths is None else None)
        self._field = MeanField(problem, cells)
        self._cell = torch.from_numpy(cells.at(*entries.labels))
        lumps = Lumps(self._field, _TOLERANCE / 10)
        for count in _KNOT_COUNTS:
            roots = np.linspace(0, math.sqrt(horizon), count + 1)
            moments, _ = refine(
                lumps,
                lambda accuracy, level, times=roots**2: _moments(lumps, times, accuracy, level),  # type: ignore[misc]
                lambda coarse, fine: _gap(coarse, fine) / problem.width,
                _TOLERANCE,
                accuracy=1e-3,
            )
            # With every other knot left out, the error is at least four times as large.
            sparse = make_interp_spline(roots[::2], moments[::2, :1])(roots[1::2])
            if _gap(sparse, moments[1::2]) <= 4 * _TOLERANCE * problem.width:
                self._spline = make_interp_spline(roots, moments)
                return
        raise ValueError(
            f"times reach {horizon:g}, and the limit changes too abruptly to be followed for so "
            "long. Shorten times."
        )

    def partials(self, t: float) -> Tensor:
        """DₖF(M(t)), of shape (features, entries)."""
        return self._field.partials(self._at(t))[:, self._cell]

    def drift(self, partials: Tensor, x: Tensor) -> Tensor:
        """The drift at values ``x`` of shape (..., entries)."""
        return self._field.drift(partials, x[..., None])[..., 0].expand_as(x)

    def sigma(self, t: float) -> Tensor:
        """σ(t, Γ(t)), of shape (entries,)."""
        return self._field.sigma(t, self._at(t)[0])[self._cell]

    def _at(self, t: float) -> Tensor:
        moments = torch.from_numpy(self._spline(math.sqrt(t)))
        moments[0].clamp_(*self._field.problem.box)
        return moments


def require_density(problem: Problem, horizon: float, resolution: int | None) -> None:
    """Refuse a problem that the Fokker-Planck engine would refuse."""
    try:
        solve_fokker_planck(problem, horizon, resolution=resolution, tolerance=1e-2 * problem.width)
    except TooLittleNoise as error:
        raise ValueError(
            "sigma is too small beside the drift for a coupling, which takes its mean field from "
            f"the Fokker-Planck equation: {error.args[0]}. Compare in the cut norm instead, by "
            "convergence_study."
        ) from None


def _moments(lumps: Lumps, times: Array, accuracy: float, level: int) -> Array:
    """Of shape (time, features, cells)."""
    shape = len(times), len(lumps.field.features), lumps.cells.count
    request = f"The limit's mean field on {lumps.cells.size} labels at {len(times)} times"
    checks.require_memory(32 * math.prod(shape), request, "Lower n, or shorten times.")
    solver, moments = Galerkin(lumps, accuracy, level, times[1]), np.empty(shape)
    for k, t in enumerate(solver.visit(times, "mean field")):
        now = solver.moments if t else lumps.moments(solver.values, solver.weights)
        moments[k] = now[:, lumps.of_cell].numpy()
    return moments


def _gap(first: Array, second: Array) -> float:
    """The RMS difference in Γ at the worst time."""
    return math.sqrt(np.square(first[:, 0] - second[:, 0]).mean(axis=-1).max())
