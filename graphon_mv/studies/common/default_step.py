"""How fast a problem moves, which sets the steps of explicit schemes."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import StepGraphon, block_widths, midpoints
from graphon_mv.problem import Problem
from graphon_mv.studies.common.arguments import kernels_at
from graphon_mv.studies.common.reference import mean_start, roughly, solve_limit

_SMALL_RESOLUTION = 4
#: Where the limit is examined, as shares of the last time.
_SHARES = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])
#: Keeps the last digits of a measured pace from deciding a step.
_SLACK = 1.001


class Pace(NamedTuple):
    """The largest values along the limit."""

    #: The spectral radius of DR's derivative. A step τ is unstable past 2/stiffness.
    stiffness: float
    #: The RMS of DR, from the first saved time on.
    speed: float
    sigma: float


def steps_for(step: Any, problem: Problem, sizes: list[int], times: Array) -> dict[int, float]:
    """τ at each size. By default `step_scale` over n."""
    if step is None:
        scale = step_scale(problem, times, sizes[0], measure_pace(problem, times))
        return {n: scale / n for n in sizes}
    if callable(step):
        return {n: checks.positive(f"step({n})", step(n)) for n in sizes}
    return dict.fromkeys(sizes, checks.positive("step", step))


def step_scale(problem: Problem, times: Array, smallest: int, pace: Pace) -> float:
    """The c of τ = c/n: 1, unless the horizon is shorter or the problem has another time scale.

    Dividing the horizon by a whole number, or halving, keeps round times on the grid of steps.
    """
    horizon, diffusion = float(times[-1]), (4 * pace.sigma / problem.width) ** 2
    rate = max(pace.stiffness / 4, pace.speed / problem.width, diffusion) / _SLACK
    scale = horizon / max(math.ceil(horizon * rate), 1) if rate < 1 / 4 else min(horizon, 1)
    # At the smallest size a step must be stable, and its noise a quarter of the box at most.
    excess = scale / smallest * max(pace.stiffness, diffusion) / _SLACK
    return scale / 2 ** math.ceil(math.log2(max(excess, 1)))


def small_resolution(problem: Problem) -> int | None:
    """A start's own blocks if they are few, and else a few equal cells."""
    widths = problem.initial.widths
    return None if widths is not None and len(widths) <= _SMALL_RESOLUTION else _SMALL_RESOLUTION


def small_limit(problem: Problem, times: Array, seed: int) -> xr.Dataset:
    """Γ on the small grid, by the engine that a study would choose."""
    resolution, tolerance = small_resolution(problem), 1e-3 * problem.width
    return solve_limit(problem, times, resolution=resolution, tolerance=tolerance, rng=seed)


def measure_pace(problem: Problem, times: Array) -> Pace:
    """Examine DR and σ along the limit on the small grid. No seed of the user's changes it."""
    first = times[times > 0][0]
    examined = np.unique(np.append(_SHARES * times[-1], first).astype(np.float32)).astype(float)
    widths = block_widths(None, _SMALL_RESOLUTION)
    try:
        kernels = kernels_at(small_limit(roughly(problem, times), examined, 0), examined, "limit")
    except ValueError:  # A problem that no engine takes can still be studied against a given limit.
        kernels = [mean_start(problem.initial, widths)] * len(examined)
    cells, labels, rows = Cells(kernels[0].widths), midpoints(widths), []
    for t, kernel in zip(examined, kernels, strict=True):
        gamma, slope = cells.pack(kernel.values), _slope(problem, cells, kernel.values)
        speed = np.sqrt(np.mean(slope**2)) * (t > 0.999 * first)
        sigma = problem.diffusion(t, torch.from_numpy(kernel(labels[:, None], labels))[None]).max()
        rows.append((_stiffness(problem, cells, gamma, slope), speed, float(sigma)))
    return Pace(*np.max(rows, axis=0).tolist())


def _slope(problem: Problem, cells: Cells, values: Array) -> Array:
    return cells.pack(problem.objective.derivative(StepGraphon(values, cells.widths)).numpy())


def _stiffness(problem: Problem, cells: Cells, gamma: Array, slope: Array) -> float:
    """By finite differences in each cell, which step away from the nearer wall."""
    nudges = 1e-5 * problem.width * np.where(gamma < np.mean(problem.box), 1, -1)
    moved = [_slope(problem, cells, values) for values in cells.unpack(gamma + np.diag(nudges))]
    return float(np.abs(np.linalg.eigvals((moved - slope) / nudges[:, None])).max())
