"""The limit that a study measures against, and how far it may be from Γ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.convert import as_step_graphon, block_averages, coarsen
from graphon_mv.graphons.laws import Law
from graphon_mv.graphons.step import StepGraphon, block_widths, common_refinement, difference
from graphon_mv.limit.calls.engines import simulate_limit
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.metrics.cut_norm import cut_bracket
from graphon_mv.problem import Problem
from graphon_mv.results.trajectories import as_trajectory
from graphon_mv.studies.common.arguments import kernels_at
from graphon_mv.studies.common.interpolation import interpolated

#: On a grid this many times finer than a matrix's, the cells' error is a quarter of the matrix's.
FINEST = 4
#: The start is sampled on about this many cells a side, to see what a grid misses of it.
_FINE = 1024
#: Below this resolution a kernel says too little about its own smoothness.
_COARSE = 8


@dataclass(frozen=True)
class Reference:
    """The claimed limit at each time, with the cut norms by which it may be wrong."""

    kernels: list[StepGraphon]
    #: Whether the kernels are a function's values at their midpoints, and not step graphons.
    are_samples: bool
    #: The most cells a side to which the kernels are interpolated for a gap; 0 if they are not.
    resolution: int
    solver_error: float
    label_error: float

    @property
    def error(self) -> float:
        """The sum of the two errors."""
        return self.solver_error + self.label_error

    def beside(self, n: int) -> Iterator[StepGraphon]:
        """The kernels that the gaps of a matrix of size ``n`` are measured against."""
        size = min(self.resolution, FINEST * n)
        return (interpolated(k, size) if size > k.size else k for k in self.kernels)

    def at_labels(self, n: int) -> Iterator[StepGraphon]:
        """Γ((i + ½)/n, (j + ½)/n), whose blocks end where those of an n×n matrix do."""
        read = interpolated if self.are_samples else as_step_graphon
        return (read(kernel, n) for kernel in self.kernels)


def as_reference(
    problem: Problem | None, limit: Any, kernels: list[StepGraphon], n: int
) -> Reference:
    """A limit in any form, whose ``kernels`` have been read, for matrices of size up to ``n``."""
    attrs, first = limit.attrs if isinstance(limit, xr.Dataset) else {}, kernels[0]
    finest, error = int(attrs.get("interpolated_resolution", 0)), solver_error(problem, limit)
    if problem is None and _is_block_model(limit, first):
        return Reference(kernels, False, 0, error, 0.0)
    start = None if problem is None else problem.initial
    sampled = (start is None or start.widths is None) and first.size >= _COARSE
    # The error of a result counts its labels only if the engine chose the cells. Those are accurate
    # at their midpoints, but too few for a step graphon.
    if sampled and not finest and first.size < n and attrs.get("label_error", math.inf) <= error:
        fine = [interpolated(kernel, 2 * n) for kernel in kernels]
        return Reference(kernels, True, 2 * n, error, label_errors(start, fine).max())
    labels = float(label_errors(start, kernels).max())
    if finest:
        labels = grid_error(labels * first.size / n, n, finest)
        labels += float(attrs["interpolation_error"])
    return Reference(kernels, sampled and first.has_equal_blocks, finest, error, labels)


def grid_error(grid_gap: float, n: int, size: int) -> float:
    """What reading a smooth Γ on ``size`` cells a side does to the gap of a matrix of size ``n``.

    ``grid_gap`` is the cut norm between Γ and its values on n cells. Past n the error is of second
    order: the best cut divides each row at some label, and rounding an optimum costs its square.
    """
    return grid_gap * n / size * min(n / size, 1)


def _is_block_model(limit: Any, first: StepGraphon) -> bool:
    """With no start to tell, whether a claim means its own blocks, and not a function's samples."""
    if isinstance(limit, xr.Dataset) and "label_error" in limit.attrs:
        return not limit.attrs["label_error"]
    trajectory = as_trajectory(limit, "limit")
    given = limit if trajectory.times is None else trajectory.kernels[0][0]
    return isinstance(given, StepGraphon) or first.size < _COARSE


def cut_gap(first: StepGraphon, second: StepGraphon) -> float:
    """The lower bound on ‖first - second‖□."""
    return cut_bracket(*difference(first, second), tight=False).lower


def worst_rms(squares: xr.DataArray) -> float:
    """`Cells.norm_from_squares` at the worst time, for a variable of a limit's result."""
    cells = Cells(squares["width"].to_numpy())
    return float(cells.norm_from_squares(cells.pack(squares.to_numpy())).max())


def small_resolution(problem: Problem, size: int) -> int | None:
    """For a solution that must be cheap: the start's own blocks if few, and else ``size``."""
    widths = problem.initial.widths
    return None if widths is not None and len(widths) <= size else size


def label_errors(start: Law | None, kernels: list[StepGraphon]) -> Array:
    """The cut norm by which each kernel may miss Γ, because it has finitely many cells.

    That error is proportional to the cells' width, so it is half the distance to the kernel's own
    coarsening. It is at least what the midpoints miss of the start, such as a jump's place.
    """
    widths = kernels[0].widths
    if start is None:
        missed = 0.0
    elif start.widths is not None:
        own = mean_start(start, start.widths)
        if len(common_refinement(widths, start.widths)[0]) == len(widths):
            return np.zeros(len(kernels))
        missed = cut_gap(own, mean_start(start, widths))
    else:
        missed = missed_by_midpoints(start, widths)
    halved = [cut_gap(kernel, coarsen(kernel, max(kernel.size // 2, 1))) for kernel in kernels]
    return np.maximum(np.array(halved) / 2, missed)


def solver_error(problem: Problem | None, limit: Any) -> float:
    """The error from particles and steps: a cut norm, or the RMS that bounds it. 0 if unknown."""
    attrs = limit.attrs if isinstance(limit, xr.Dataset) else {}
    for name in "cut_error", "estimated_error":
        if name in attrs:
            return float(attrs[name])
    if attrs.get("engine") != "simulate_limit":
        return 0.0
    sampling = attrs.get("sampling_error", math.nan)
    if math.isnan(sampling):  # One replica has no error bars. Independent particles would do this.
        sampling = worst_rms(limit["variance"] / attrs["particles"])
    return math.hypot(sampling, _step_error(problem, limit) if problem and "dt" in attrs else 0)


def l2_level(limit: Any, times: Array) -> Array:
    """√∫∫Var X at each time, to which ‖W⁽ⁿ⁾ - Γ‖₂ tends; NaN if ``limit`` has no variance."""
    if not isinstance(limit, xr.Dataset) or "variance" not in limit:
        return np.full(len(times), np.nan)
    variances = kernels_at(limit["variance"], times, "limit")
    return np.sqrt([max(variance.mean(), 0) for variance in variances])


def _step_error(problem: Problem, limit: xr.Dataset) -> float:
    """A run with a given ``dt`` does not know its bias, so measure it on a small grid."""
    times, scheme = np.atleast_1d(limit["time"]), limit.attrs["scheme"]
    settings: dict[str, Any] = {"resolution": small_resolution(problem, _COARSE), "rng": 0}
    exact = solve_block_model(problem, times, tolerance=2e-4 * problem.width, **settings)
    scheme = "mirror" if scheme == "torchsde" else scheme  # Folding is mirroring.
    stepped = simulate_limit(
        problem, times, dt=limit.attrs["dt"], scheme=scheme, particles=4096, replicas=4, **settings
    )
    return worst_rms((stepped["gamma"] - exact["gamma"]) ** 2)


def missed_by_midpoints(start: Law, widths: Array) -> float:
    """The cut norm between the start's averages over cells and its values at their midpoints."""
    if 2 * len(widths) > _FINE:
        return 0.0
    fine = mean_start(start, block_widths(None, _FINE // len(widths) * len(widths)))
    seen = widths if len(widths) >= _COARSE else block_widths(None, _COARSE * len(widths))
    means = block_averages(fine.values, fine.widths, seen)
    return cut_gap(StepGraphon((means + means.T) / 2, seen), mean_start(start, widths))


def mean_start(start: Law, widths: Array) -> StepGraphon:
    """E X(0) at the midpoints of the blocks ``widths``."""
    cells = Cells(widths)
    values, weights = start.atoms(*cells.labels, 4)
    return StepGraphon(cells.unpack((values * weights).sum(axis=1)), widths)
