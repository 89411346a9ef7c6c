"""Propagation of chaos: as n grows, entries become independent copies of the limit's X."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks, task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.graphons.step import block_of, grid_labels, midpoints
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Pnsgd
from graphon_mv.studies.common.arguments import as_sizes, checked_options, study_times
from graphon_mv.studies.common.default_step import steps_for
from graphon_mv.studies.entry_statistics import (
    law_distances,
    pooled_correlations,
    pooled_covariances,
)

_OPTIONS = "batch", "gradient", "noise", "scheme", "dtype", "device"
#: An odd count keeps round numbers, such as a start of 0.5, off the bins' edges.
_BINS = 251
#: Replicas run in groups: enough for their spread to give the correlations' errors, and small
#: enough to bound a task's memory.
_FEWEST_GROUPS, _LARGEST_GROUP = 16, 64


def chaos_study(
    problem: Problem,
    times: Any,
    *,
    sizes: Any = (8, 16, 32, 64),
    step: float | Callable[[int], Any] | None = None,
    replicas: int = 1024,
    at: Any = (0.25, 0.75),
    resolution: int | None = None,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
    **options: Any,
) -> xr.Dataset:
    """Compare the law of one entry Wᵢⱼ(t) with that of X(t) at its labels, and correlate entries.

    Labels are fixed, so everything is conditional on them, as in the theorem.

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    sizes : sequence of int
        The values of n, each at least 4.
    step : float or callable, optional
        As in `convergence_study`.
    replicas : int
        Runs at each size, at least 32. Each gives one sample of the entry.
    at : (float, float)
        The entry's labels. They move to the centre of their cell of the limit, and the two
        nearest vertices of each matrix take exactly those labels.
    resolution : int, optional
        Of the limit. By default the start's own blocks, or 32.
    executor, checkpoint, rng
        As in `convergence_study`.
    **options
        ``batch``, ``gradient``, ``noise``, ``scheme``, ``dtype`` and ``device``, for `pnsgd`.

    Returns
    -------
    xarray.Dataset
        Over (n, time): the distances ``wasserstein`` (W₁) and ``kolmogorov`` between the two laws,
        on 251 bins; ``wasserstein_noise`` and ``kolmogorov_noise``, their means for as many draws
        from the limit itself; ``correlation``, pooled over all pairs of entries that share a
        vertex, and ``disjoint_correlation`` over those that share none, each with a ``_stderr``.
        ``entry`` over (n, replica, time) holds the samples, and ``density`` the limit's law.
    """
    problem, times = require_problem(problem), study_times(times)
    sizes = as_sizes("sizes", sizes, fewest=1, smallest=4)
    replicas = checks.count("replicas", replicas, 2 * _FEWEST_GROUPS)
    options, executor = checked_options(options, _OPTIONS, chaos_study), require_executor(executor)
    algorithm = Pnsgd(problem, times, steps_for(step, problem, sizes, times), options)
    if algorithm.deterministic:
        raise ValueError("problem has sigma=0 and a fixed start, so no entry is random. Add noise.")
    widths = problem.cells(resolution).widths
    pair = _as_pair(at)
    cell = block_of(widths, pair)
    if resolution is not None or problem.initial.widths is None:
        pair = midpoints(widths)[cell]
    settings = {"sizes": sizes, "replicas": replicas, "at": pair, "resolution": resolution}
    store = Checkpoint(checkpoint, "chaos_study", rng, settings | {"step": algorithm.taus})

    solve = partial(_limit_law, problem, times, resolution, cell, store.seed)
    [law] = run_tasks("limit", {"limit": solve}, None, store)
    groups = np.array_split(range(replicas), max(_FEWEST_GROUPS, -(-replicas // _LARGEST_GROUP)))
    tasks = {
        f"n{n}-group{k}": partial(_group, algorithm, n, pair, len(group), store.seed, k)
        for n in sizes
        for k, group in enumerate(groups)
    }
    runs = run_tasks("chaos", tasks, executor, store)
    by_size = [runs[k : k + len(groups)] for k in range(0, len(runs), len(groups))]
    result = xr.concat([_statistics(own, law, problem.box) for own in by_size], "n")
    result = result.assign_coords(n=sizes, step=("n", list(algorithm.taus.values())))
    attrs = provenance(
        "chaos_study",
        problem,
        seed=store.seed,
        replicas=replicas,
        at=pair,
        limit_engine=law.attrs["engine"],
        limit_resolution=len(widths),
        **options,
    )
    return result.assign(density=law["density"]).assign_attrs(attrs)


def _as_pair(at: Any) -> Array:
    pair = checks.real_array("at", at, decimal=True)
    if pair.shape != (2,) or not ((pair >= 0) & (pair <= 1)).all():
        raise ValueError(
            f"at must be two labels in [0, 1], such as (0.25, 0.75), got {checks.brief(at)}."
        )
    return pair


def _limit_law(
    problem: Problem, times: Array, resolution: int | None, cell: Array, seed: int
) -> xr.Dataset:
    tolerance, rng = 4e-4 * problem.width, task_rng(seed, 0)
    limit = solve_block_model(
        problem, times, resolution=resolution, tolerance=tolerance, rng=rng, density=_BINS
    )
    return limit[["density"]].isel(x=cell[0], y=cell[1]).reset_coords(drop=True)


def _group(algorithm: Pnsgd, n: int, pair: Array, count: int, seed: int, k: int) -> xr.Dataset:
    """The entry in ``count`` runs, and their pooled covariances."""
    labels = grid_labels(n)
    first = np.abs(labels - pair[0]).argmin()
    second = np.where(np.arange(n) == first, np.inf, np.abs(labels - pair[1])).argmin()
    labels[[first, second]] = pair
    i, j = labels.argsort(kind="stable").argsort()[[first, second]]
    run = algorithm.run(n, task_rng(seed, n, k), labels=labels, replicas=count)
    weights = run["weights"].to_numpy().astype(np.float64, copy=False)
    return xr.Dataset(
        {
            "entry": (("replica", "time"), weights[..., i, j].copy()),
            "covariance": (("shared", "time"), pooled_covariances(weights)),
        },
        {"time": algorithm.times, "shared": [2, 1, 0]},
        provenance(
            "chaos_study",
            algorithm.problem,
            seed=seed,
            n=n,
            group=k,
            dtype=algorithm.options.get("dtype"),
        ),
    )


def _statistics(groups: list[xr.Dataset], law: xr.Dataset, box: tuple[float, float]) -> xr.Dataset:
    entry = np.concatenate([group["entry"] for group in groups])
    columns = law_distances(entry, law["density"].to_numpy(), box)
    columns |= pooled_correlations(np.array([group["covariance"] for group in groups]))
    return xr.Dataset(
        {name: ("time", column) for name, column in columns.items()}
        | {"entry": (("replica", "time"), entry)},
        {"time": law["time"], "replica": np.arange(len(entry))},
    )
