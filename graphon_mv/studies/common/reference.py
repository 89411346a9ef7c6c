"""Solving the limit with the engine that suits it, and how far any reference may be from Γ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array, Seed
from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.convert import block_averages, coarsen
from graphon_mv.graphons.laws import Law
from graphon_mv.graphons.step import StepGraphon, block_widths, common_refinement, difference
from graphon_mv.limit.engines import gradient_flow, simulate_limit, solve_fokker_planck
from graphon_mv.metrics.cut_norm import cut_bracket
from graphon_mv.problem import Problem
from graphon_mv.studies.common.arguments import kernels_at
from graphon_mv.studies.common.interpolation import interpolated

#: A grid never needs to be more than this many times finer than the matrix beside it.
FINEST = 4
#: The start is sampled on about this many cells a side, to see what a grid misses of it.
_FINE = 1024
#: Below this resolution a kernel says too little about its own smoothness.
_COARSE = 8
#: Engines that do not sample reach this share of the box's width at little cost.
_CHEAP_TOLERANCE = 1e-4
#: Noise is faint if it spreads an entry over less than this share of the box.
_FAINT = 0.05


@dataclass(frozen=True)
class Reference:
    """The claimed limit at each time, with the cut norms by which it may be wrong."""

    kernels: list[StepGraphon]
    #: The most cells a side to which the kernels are interpolated; 0 if they are not.
    resolution: int
    solver_error: float
    label_error: float

    def beside(self, n: int) -> Iterator[StepGraphon]:
        """The kernels that a matrix of size ``n`` is measured against."""
        return (interpolated(kernel, min(self.resolution, FINEST * n)) for kernel in self.kernels)


def as_reference(problem: Problem, limit: Any, kernels: list[StepGraphon]) -> Reference:
    """A limit in any form, whose ``kernels`` have been read, with its errors."""
    attrs, size = limit.attrs if isinstance(limit, xr.Dataset) else {}, kernels[0].size
    finest = int(attrs.get("interpolated_resolution", 0))
    labels = float(label_errors(problem.initial, kernels).max())
    if finest:
        labels = labels * size / finest + float(attrs["interpolation_error"])
    return Reference(kernels, finest, solver_error(problem, limit), labels)


def solve_limit(
    problem: Problem,
    times: Array,
    *,
    resolution: int | None,
    tolerance: float,
    rng: Seed,
    density: int = 0,
) -> xr.Dataset:
    """Γ by the gradient flow at σ = 0, by Fokker-Planck where it can, and else by particles."""
    try:
        return solve_without_sampling(problem, times, resolution, tolerance, density)
    except TooLittleNoiseError:
        settings: dict[str, Any] = {"resolution": resolution, "density": density or False}
        return simulate_limit(problem, times, tolerance=tolerance, rng=rng, **settings)


def solve_without_sampling(
    problem: Problem, times: Array, resolution: int | None, tolerance: float, density: int = 0
) -> xr.Dataset:
    """Γ by the gradient flow or by Fokker-Planck, which may raise `TooLittleNoiseError`."""
    tight = min(tolerance / 4, _CHEAP_TOLERANCE * problem.width)
    if problem.diffusion.is_zero and not density:
        return gradient_flow(problem, times, resolution=resolution, tolerance=tight)
    return solve_fokker_planck(
        problem, times, resolution=resolution, tolerance=tight, density=density or False
    )


def roughly(problem: Problem, times: Array) -> Problem:
    """``problem``, without a noise so faint that it is slow to solve for and moves Γ little."""
    sigma = problem.diffusion.constant
    if sigma is None or sigma * math.sqrt(times[-1]) > _FAINT * problem.width:
        return problem
    return problem.replace(sigma=0)


def cut_gap(first: StepGraphon, second: StepGraphon) -> float:
    """The lower bound on ‖first - second‖□."""
    return cut_bracket(*difference(first, second), tight=False).lower


def label_errors(start: Law, kernels: list[StepGraphon]) -> Array:
    """The cut norm by which each kernel may miss Γ, because it has finitely many cells.

    That error is proportional to the cells' width, so it is half the distance to the kernel's own
    coarsening. It is at least what the midpoints miss of the start, such as a jump's place.
    """
    widths = kernels[0].widths
    if start.widths is not None:
        own = mean_start(start, start.widths)
        if len(common_refinement(widths, start.widths)[0]) == len(widths):
            return np.zeros(len(kernels))
        missed = cut_gap(own, mean_start(start, widths))
    else:
        missed = missed_by_midpoints(start, widths)
    halved = [cut_gap(kernel, coarsen(kernel, max(kernel.size // 2, 1))) for kernel in kernels]
    return np.maximum(np.array(halved) / 2, missed)


def solver_error(problem: Problem, limit: Any) -> float:
    """The error from particles and steps: a cut norm, or the RMS that bounds it. 0 if unknown."""
    attrs = limit.attrs if isinstance(limit, xr.Dataset) else {}
    for name in "cut_error", "estimated_error":
        if name in attrs:
            return float(attrs[name])
    if attrs.get("engine") != "simulate_limit":
        return 0.0
    sampling = attrs.get("sampling_error", math.nan)
    if math.isnan(sampling):  # One replica has no error bars. Independent particles would do this.
        sampling = math.sqrt(limit["variance"].mean(("x", "y")).max() / attrs["particles"])
    return math.hypot(sampling, _step_error(problem, limit) if "dt" in attrs else 0)


def l2_level(limit: Any, times: Array) -> Array:
    """√∫∫Var X at each time, to which ‖W⁽ⁿ⁾ - Γ‖₂ tends; NaN if ``limit`` has no variance."""
    if not isinstance(limit, xr.Dataset) or "variance" not in limit:
        return np.full(len(times), np.nan)
    variances = kernels_at(limit["variance"], times, "limit")
    return np.sqrt([max(variance.mean(), 0) for variance in variances])


def _step_error(problem: Problem, limit: xr.Dataset) -> float:
    """A run with a given ``dt`` does not know its bias, so measure it on a small grid."""
    times, scheme = np.atleast_1d(limit["time"]), limit.attrs["scheme"]
    own = problem.initial.widths is not None and len(problem.initial.widths) <= _COARSE
    settings: dict[str, Any] = {"resolution": None if own else _COARSE, "rng": 0}
    exact = solve_limit(problem, times, tolerance=2e-4 * problem.width, **settings)
    scheme = "mirror" if scheme == "torchsde" else scheme  # Folding is mirroring.
    stepped = simulate_limit(
        problem, times, dt=limit.attrs["dt"], scheme=scheme, particles=4096, replicas=4, **settings
    )
    squares, widths = ((stepped["gamma"] - exact["gamma"]) ** 2).to_numpy(), exact["width"].data
    return math.sqrt((squares @ widths @ widths).max())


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
