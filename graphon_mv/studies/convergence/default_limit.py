"""The default reference of a convergence study: as accurate as its largest size needs."""

import math

import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.graphons.convert import coarsen
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.refinement import richardson_factor
from graphon_mv.studies.common.algorithm import Algorithm
from graphon_mv.studies.common.arguments import kernels_at, require_solvable_blocks
from graphon_mv.studies.common.interpolation import interpolated
from graphon_mv.studies.common.reference import (
    FINEST,
    cut_gap,
    l2_level,
    label_errors,
    missed_by_midpoints,
    solver_error,
)
from graphon_mv.studies.convergence.cut_solver import CutSolver

#: The cut norm of n×n independent entries of variance 1 is a little over this times n^(-½).
_CUT_NORM_OF_NOISE = 0.43
#: The shares of the expected gap that are left to each error. Their sum is under the third that a
#: verdict allows, and the labels get most because their error is the dearest to lower.
_LABEL_SHARE, _SOLVER_SHARE, _INTERPOLATION_SHARE = 1 / 5, 1 / 14, 1 / 20
#: Shares of the box's width: the first solution's tolerance, and a gap that counts as none.
_ROUGH, _NO_GAP = 1e-3, 1e-7
#: Grids up to the second are cheap enough to solve on. From the first on, they may be interpolated.
_ROUGH_RESOLUTION, _CHEAP_RESOLUTION = 32, 128


def default_limit(algorithm: Algorithm, sizes: list[int], seed: int) -> xr.Dataset:
    """The limit, with an error under a third of the gap that is expected at the largest size.

    A rough solution foretells that gap. It is at least that of the entries' noise, that of the
    matrix's own grid, and that of a run at the smallest size, shrunk like 1/n. The grid is then
    doubled until it is fine enough, or smooth enough to interpolate. In that case the attributes
    ``interpolated_resolution`` and ``interpolation_error`` say so.
    """
    problem, times, largest = algorithm.problem, algorithm.times, sizes[-1]
    assert problem is not None
    require_solvable_blocks(problem)
    solver = CutSolver(problem, times, task_rng(seed, 0))

    def solve(resolution: int, tolerance: float) -> tuple[xr.Dataset, list[StepGraphon], float]:
        """The limit, its kernels, and their error from labels on the largest matrix's grid."""
        limit = solver(resolution if problem.initial.widths is None else None, tolerance)
        kernels = kernels_at(limit, times, "limit")
        return limit, kernels, label_errors(problem.initial, kernels).max() * resolution / largest

    resolution, tolerance = min(sizes[0], _ROUGH_RESOLUTION), _ROUGH * problem.width
    limit, kernels, grid_gap = solve(resolution, tolerance)
    gap = _CUT_NORM_OF_NOISE * l2_level(limit, times).max() / math.sqrt(largest)
    if gap * _LABEL_SHARE <= grid_gap or gap < _ROUGH * problem.width:
        gap = max(gap, _pilot_gap(algorithm, sizes[0], kernels, seed) * sizes[0] / largest)
    changes: list[float] = []
    while True:
        expected = max(gap, grid_gap, _NO_GAP * problem.width)
        finer = min(max(grid_gap / (_LABEL_SHARE * expected), 1 / largest), FINEST)
        # A power of two keeps the common refinement with each matrix small.
        wanted = math.ceil(largest * 2.0 ** math.ceil(math.log2(finer)))
        accurate = min(tolerance, solver_error(problem, limit)) <= _SOLVER_SHARE * expected
        if accurate and wanted <= resolution:
            return limit
        if accurate and wanted > _CHEAP_RESOLUTION and resolution >= _ROUGH_RESOLUTION and changes:
            missed = missed_by_midpoints(problem.initial, kernels[0].widths)
            error = max(changes[-1] * richardson_factor(changes, 4), missed)
            if error <= _INTERPOLATION_SHARE * expected:
                return limit.assign_attrs(interpolated_resolution=wanted, interpolation_error=error)
        doubled, coarse = wanted > resolution, kernels
        resolution, tolerance = resolution * (1 + doubled), _SOLVER_SHARE * expected
        limit, kernels, grid_gap = solve(resolution, tolerance)
        if doubled:
            pairs = zip(coarse, kernels, strict=True)
            changes.append(max(cut_gap(interpolated(old, resolution), new) for old, new in pairs))


def _pilot_gap(algorithm: Algorithm, n: int, limit: list[StepGraphon], seed: int) -> float:
    """The gap of one run, on the cells of ``limit`` so that their error does not count."""
    run = algorithm.kernels(n, task_rng(seed, 1))
    if algorithm.problem.initial.widths is None:
        run = [coarsen(w, limit[0].size) for w in run]
    return max(map(cut_gap, run, limit))
