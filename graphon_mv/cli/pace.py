"""How fast a problem moves, which sets the steps of explicit schemes."""

from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem
from graphon_mv.studies.arguments import kernels_at
from graphon_mv.studies.reference import solve_limit

_SMALL_RESOLUTION = 4
#: Where the limit is examined, as shares of the last time.
_SHARES = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])


class Pace(NamedTuple):
    """The largest values along the limit."""

    #: The spectral radius of DR's derivative. A step τ is unstable past 2/stiffness.
    stiffness: float
    #: The RMS of DR, from the first saved time on.
    speed: float
    sigma: float


def small_resolution(problem: Problem) -> int | None:
    """A start's own blocks if they are few, and else a few equal cells."""
    widths = problem.initial.widths
    return None if widths is not None and len(widths) <= _SMALL_RESOLUTION else _SMALL_RESOLUTION


def small_limit(problem: Problem, times: Array, seed: int) -> xr.Dataset:
    """Γ on the small grid, by the engine that a study would choose."""
    resolution, tolerance = small_resolution(problem), 1e-3 * problem.width
    return solve_limit(problem, times, resolution=resolution, tolerance=tolerance, rng=seed)


def measure_pace(problem: Problem, times: Array, seed: int) -> Pace:
    """Examine DR and σ along the limit on the small grid."""
    first = times[times > 0][0]
    examined = np.unique(np.append(_SHARES * times[-1], first).astype(np.float32)).astype(float)
    kernels = kernels_at(small_limit(problem, examined, seed), examined, "limit")
    field = MeanField(problem, Cells(kernels[0].widths))
    rows = []
    for t, kernel in zip(examined, kernels, strict=True):
        gamma, slope = field.cells.pack(kernel.values), _slope(problem, field.cells, kernel.values)
        speed = np.sqrt(np.mean(slope**2)) * (t > 0.999 * first)
        sigma = field.sigma(t, torch.from_numpy(gamma)).max()
        rows.append((_stiffness(problem, field.cells, gamma, slope), speed, float(sigma)))
    return Pace(*np.max(rows, axis=0).tolist())


def _slope(problem: Problem, cells: Cells, values: Array) -> Array:
    return cells.pack(problem.objective.derivative(StepGraphon(values, cells.widths)).numpy())


def _stiffness(problem: Problem, cells: Cells, gamma: Array, slope: Array) -> float:
    """By finite differences in each cell, which step away from the nearer wall."""
    nudges = 1e-5 * problem.width * np.where(gamma < np.mean(problem.box), 1, -1)
    moved = [_slope(problem, cells, values) for values in cells.unpack(gamma + np.diag(nudges))]
    return float(np.abs(np.linalg.eigvals((moved - slope) / nudges[:, None])).max())
