"""The default reference of a convergence study: as accurate as its largest size needs."""

import math
from typing import NamedTuple

import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.graphons.convert import coarsen
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.refinement import Refined, refine, richardson_factor
from graphon_mv.studies.common.algorithm import Algorithm
from graphon_mv.studies.common.arguments import kernels_at, require_solvable_blocks
from graphon_mv.studies.common.interpolation import interpolated
from graphon_mv.studies.common.reference import (
    FINEST,
    cut_gap,
    grid_error,
    l2_level,
    label_errors,
    missed_by_midpoints,
    solver_error,
)
from graphon_mv.studies.convergence.cut_solver import CutSolver

#: The cut norm of n×n independent entries of variance 1 is a little over this times n^(-½).
_CUT_NORM_OF_NOISE = 0.43
#: Shares of the expected gap. All errors together stay under the third that a verdict allows. The
#: labels get more of it than the solver, since their error is the dearest to lower.
_WHOLE_SHARE, _LABEL_SHARE, _SOLVER_SHARE = 0.32, 1 / 5, 1 / 14
#: Shares of the box's width: the first solution's tolerance, and a gap that counts as none.
_ROUGH, _NO_GAP = 1e-3, 1e-7
#: The coarsest grid that may be interpolated, and the finest that is cheap enough to solve on.
_ROUGH_RESOLUTION, _CHEAP_RESOLUTION = 32, 128


class _Level(NamedTuple):
    """A solution on one grid, and what it foretells."""

    limit: xr.Dataset
    kernels: list[StepGraphon]
    resolution: int
    solver_error: float
    #: The gap that the largest matrix has from its own grid alone.
    grid_gap: float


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
    solver, start = CutSolver(problem, times, task_rng(seed, 0)), problem.initial

    def solve(resolution: int, tolerance: float) -> _Level:
        limit = solver(resolution if start.widths is None else None, tolerance)
        kernels = kernels_at(limit, times, "limit")
        grid_gap = label_errors(start, kernels).max() * resolution / largest
        error = min(tolerance, solver_error(problem, limit))
        return _Level(limit, kernels, resolution, error, grid_gap)

    rough = solve(min(sizes[0], _ROUGH_RESOLUTION), _ROUGH * problem.width)
    gap = _CUT_NORM_OF_NOISE * l2_level(rough.limit, times).max() / math.sqrt(largest)
    if gap * _LABEL_SHARE <= rough.grid_gap or gap < _ROUGH * problem.width:
        run = algorithm.kernels(sizes[0], task_rng(seed, 1))
        if start.widths is None:  # On the limit's cells, so that their error does not count.
            run = [coarsen(w, rough.resolution) for w in run]
        gap = max(gap, max(map(cut_gap, run, rough.kernels)) * sizes[0] / largest)
    changes: list[float] = []

    def needs(level: _Level) -> tuple[float, int, bool]:
        """The expected gap, the cells that it takes, and whether the solver's error is small."""
        expected = max(gap, level.grid_gap, _NO_GAP * problem.width)
        wanted = _cells(level.grid_gap / (_LABEL_SHARE * expected), largest)
        return expected, wanted, level.solver_error <= _SOLVER_SHARE * expected

    def finer(state: Refined[_Level]) -> _Level | None:
        (expected, wanted, accurate), size = needs(state.fine), state.fine.resolution
        if accurate and wanted <= size:
            return None
        return solve(size * (1 + (wanted > size)), _SOLVER_SHARE * expected)

    def interpolation(level: _Level) -> tuple[int, float]:
        """The cells to interpolate to, and the error of doing so."""
        expected, wanted, _ = needs(level)
        # Past the matrix's own grid, `grid_error` is of second order.
        cells = _cells(math.sqrt(max(level.grid_gap / (_LABEL_SHARE * expected), 1)), largest)
        missed = missed_by_midpoints(start, level.kernels[0].widths)
        error = max(changes[-1] * richardson_factor(changes, 4), missed)
        return min(wanted, cells), error

    def share(coarse: _Level, fine: _Level) -> float:
        """The whole error if ``fine`` were interpolated, as a share of the expected gap."""
        (expected, wanted, accurate), size = needs(fine), fine.resolution
        if size > coarse.resolution:
            pairs = zip(coarse.kernels, fine.kernels, strict=True)
            changes.append(max(cut_gap(interpolated(old, size), new) for old, new in pairs))
        is_needed = wanted > max(size, _CHEAP_RESOLUTION)
        if not (is_needed and accurate and changes and size >= _ROUGH_RESOLUTION):
            return math.inf
        cells, error = interpolation(fine)
        total = error + fine.solver_error + grid_error(fine.grid_gap, largest, cells)
        return total / expected

    refined = refine(rough, finer, share, _WHOLE_SHARE)
    if not refined.converged:
        return refined.fine.limit
    cells, error = interpolation(refined.fine)
    return refined.fine.limit.assign_attrs(interpolated_resolution=cells, interpolation_error=error)


def _cells(factor: float, n: int) -> int:
    """``factor``·n, up to a power of two times n, which has a small common refinement with n."""
    return math.ceil(n * 2.0 ** math.ceil(math.log2(min(max(factor, 1 / n), FINEST))))
