"""The limit by whichever engine gets there soonest."""

from typing import Any

import xarray as xr

from graphon_mv.checks import Seed
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.engines import gradient_flow, simulate_limit, solve_fokker_planck
from graphon_mv.problem import Problem, require_problem


def solve_limit(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    observe: Any = None,
    density: bool | int = False,
    rng: Seed = None,
) -> xr.Dataset:
    """Γ by the gradient flow at σ = 0, by Fokker-Planck where it can, and else by particles."""
    goal = 1e-3 * require_problem(problem).width if tolerance is None else tolerance
    given: dict[str, Any] = {
        "resolution": resolution,
        "tolerance": goal,
        "labels": labels,
        "observe": observe,
    }
    if problem.diffusion.is_zero and not density:
        return gradient_flow(problem, times, **given)
    try:
        return solve_fokker_planck(problem, times, density=density, **given)
    except EngineLimitError:
        return simulate_limit(problem, times, density=density, rng=rng, **given)


def solve_block_model(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None,
    tolerance: float,
    density: bool | int = False,
    rng: Seed = None,
) -> xr.Dataset:
    """`solve_limit` on ``problem.cells(resolution)``, for callers that need no label error."""
    if resolution is None and problem.initial.widths is None:
        resolution = problem.cells().size
    return solve_limit(
        problem, times, resolution=resolution, tolerance=tolerance, density=density, rng=rng
    )
