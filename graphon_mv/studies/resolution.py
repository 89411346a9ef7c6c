"""The error that comes from giving the limit finitely many cells."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks, task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.comparison import gaps
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.clock import as_times
from graphon_mv.studies.common.arguments import as_sizes, kernels_at
from graphon_mv.studies.common.reference import label_errors

#: The default tolerance, as a share of the box's width: under the ripple's gap at 64 cells.
_TOLERANCE = 4e-4


def resolution_study(
    problem: Problem,
    times: Any,
    *,
    resolutions: Any = (8, 16, 32, 64),
    tolerance: float | None = None,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
) -> xr.Dataset:
    """Solve the limit at several resolutions, and measure Γₘ(t) against the finest.

    As a kernel, Γₘ errs like 1/m, since it is constant on each cell. For a smooth start its
    averages, such as the objective, err only like 1/m².

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    resolutions : sequence of int
        The values of m.
    tolerance : float, optional
        The most RMS error that each solution may have on its own cells. By default 0.04% of the
        box's width. The engine is chosen as in `solve_limit`.
    executor, checkpoint, rng
        As in `convergence_study`. Only particles use ``rng``.

    Returns
    -------
    xarray.Dataset
        Over (resolution, time): ``cut_lower``, ``cut_upper`` and ``l2`` of the difference from the
        finest; any ``objective``, and its difference ``objective_gap``; and ``label_error``, the
        cut norm by which Γₘ is estimated to miss the true Γ, which the finest has too. A gap below
        ``solver_error`` says nothing about the resolution.
    """
    problem, times, executor = require_problem(problem), as_times(times), require_executor(executor)
    sizes = as_sizes("resolutions", resolutions)
    problem.cells(sizes[-1])  # This refuses a grid that cannot fit, before any work.
    goal = (
        _TOLERANCE * problem.width if tolerance is None else checks.positive("tolerance", tolerance)
    )
    settings = {"times": times, "resolutions": sizes, "tolerance": goal}
    store = Checkpoint(checkpoint, "resolution_study", rng, settings)
    tasks = {f"resolution{m}": partial(_solve, problem, times, m, goal, store.seed) for m in sizes}
    limits = run_tasks("resolutions", tasks, executor, store)

    kernels = [kernels_at(limit, times, "limit") for limit in limits]
    rows = [[gaps(*pair) for pair in zip(own, kernels[-1], strict=True)] for own in kernels]
    columns = {name: np.array([[gap[name] for gap in row] for row in rows]) for name in rows[0][0]}
    if problem.objective is not None:
        columns["objective"] = np.array([limit["objective"] for limit in limits])
        columns["objective_gap"] = np.abs(columns["objective"] - columns["objective"][-1])
    columns["label_error"] = np.array([label_errors(problem.initial, own) for own in kernels])
    result = xr.Dataset(
        {name: (("resolution", "time"), column) for name, column in columns.items()},
        {"resolution": sizes, "time": times},
        provenance("resolution_study", problem, seed=store.seed, tolerance=goal),
    )
    result["solver_error"] = "resolution", [limit.attrs["estimated_error"] for limit in limits]
    result["solver"] = "resolution", [limit.attrs["engine"] for limit in limits]
    return result


def _solve(problem: Problem, times: Array, size: int, tolerance: float, seed: int) -> xr.Dataset:
    rng = task_rng(seed, size)
    limit = solve_block_model(problem, times, resolution=size, tolerance=tolerance, rng=rng)
    return limit[["gamma", *problem.observed]]
