"""The default reference of a convergence study: as accurate as its largest size needs."""

import math

import numpy as np
import xarray as xr

from graphon_mv.graphons.convert import coarsen
from graphon_mv.studies.algorithm import Pnsgd, UserAlgorithm
from graphon_mv.studies.arguments import kernels_at
from graphon_mv.studies.reference import cut_gap, l2_level, label_errors, solve_limit
from graphon_mv.studies.tasks import task_rng

#: The cut norm of n×n independent entries of variance 1 is a little over this times n^(-½).
_CUT_NORM_OF_NOISE = 0.43
#: The shares of the expected gap that are left to the cells and to the solver.
_LABEL_SHARE, _SOLVER_SHARE = 1 / 5, 1 / 14
#: The grid is at most this many times finer than the largest matrix.
_FINEST = 4
_FIRST_RESOLUTION = 32


def default_limit(algorithm: Pnsgd | UserAlgorithm, sizes: list[int], seed: int) -> xr.Dataset:
    """The limit, with an error under a third of the gap that is expected at the largest size.

    A rough solution foretells that gap. It is at least that of the entries' noise, that of the
    matrix's own grid, and that of a run at the smallest size, shrunk like 1/n.
    """
    problem, times, largest = algorithm.problem, algorithm.times, sizes[-1]
    blocks = problem.initial.widths is not None

    def solve(resolution: int, tolerance: float) -> tuple[xr.Dataset, float]:
        """The limit, and its error from labels if it had as many cells as the largest matrix."""
        size, rng = None if blocks else resolution, task_rng(seed, 0)
        limit = solve_limit(problem, times, resolution=size, tolerance=tolerance, rng=rng)
        errors = label_errors(problem.initial, kernels_at(limit, times, "limit"))
        return limit, errors.max() * resolution / largest

    resolution = min(sizes[0], _FIRST_RESOLUTION)
    limit, grid_gap = solve(resolution, 1e-3 * problem.width)
    gap = _CUT_NORM_OF_NOISE * l2_level(limit, times).max() / math.sqrt(largest)
    if gap * _LABEL_SHARE <= grid_gap or gap < 1e-3 * problem.width:
        gap = max(gap, _pilot_gap(algorithm, sizes[0], limit, seed) * sizes[0] / largest)
    while True:
        expected = max(gap, grid_gap, 1e-7 * problem.width)
        finer = min(grid_gap / (_LABEL_SHARE * expected), _FINEST)
        # A power of two keeps the common refinement with each matrix small.
        wanted = math.ceil(largest * 2.0 ** math.ceil(math.log2(max(finer, 1 / largest))))
        accurate = limit.attrs["estimated_error"] <= _SOLVER_SHARE * expected
        if wanted <= resolution and (
            accurate or limit.attrs["tolerance"] <= _SOLVER_SHARE * expected
        ):
            return limit
        resolution = max(resolution, wanted)
        limit, grid_gap = solve(resolution, _SOLVER_SHARE * expected)


def _pilot_gap(algorithm: Pnsgd | UserAlgorithm, n: int, limit: xr.Dataset, seed: int) -> float:
    """The gap of one run, on the cells of ``limit`` so that their error does not count."""
    run = algorithm.kernels(n, task_rng(seed, 1))
    pairs = zip(run, kernels_at(limit, algorithm.times, "limit"), strict=True)
    if algorithm.problem.initial.widths is None:
        return np.max([cut_gap(coarsen(w, gamma.size), gamma) for w, gamma in pairs])
    return np.max([cut_gap(w, gamma) for w, gamma in pairs])
