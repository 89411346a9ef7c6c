"""Does the finite system converge to the limit, and how fast?"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks
from graphon_mv.checks import Array, Seed
from graphon_mv.metrics.cut_norm import require_size
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Algorithm, Pnsgd, UserAlgorithm
from graphon_mv.studies.common.arguments import (
    as_sizes,
    checked_options,
    kernels_at,
    study_times,
)
from graphon_mv.studies.common.default_step import step_vanishes, steps_for
from graphon_mv.studies.common.estimates import CONFIDENCE
from graphon_mv.studies.common.reference import Reference, as_reference, l2_level
from graphon_mv.studies.convergence.default_limit import default_limit
from graphon_mv.studies.convergence.evidence import MatrixEvidence
from graphon_mv.studies.convergence.runs import (
    Budget,
    group_task,
    replica_task,
    run_replicas,
    run_work,
)
from graphon_mv.studies.convergence.verdict import judge

_OPTIONS = "batch", "gradient", "noise", "scheme", "labels", "dtype", "device"
_GAPS = "cut_lower", "cut_upper", "l2"
_LIMIT_SETTINGS = (
    "engine",
    "objective",
    "drift",
    "sigma",
    "resolution",
    "interpolated_resolution",
    "tolerance",
    "particles",
    "dt",
    "seed",
)


def convergence_study(
    problem: Problem | None,
    times: Any,
    *,
    sizes: Any = (32, 64, 128, 256, 512),
    step: float | Callable[[int], Any] | None = None,
    replicas: int = 4,
    limit: Any = None,
    simulate: Callable[[int, Array, np.random.Generator], Any] | None = None,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
    **options: Any,
) -> xr.Dataset:
    """Measure maxₜ ‖W⁽ⁿ⁾(t) - Γ(t)‖□ as n grows, fit its rate, and judge whether it vanishes.

    Parameters
    ----------
    problem : Problem or None
        None tests a pair of your own, ``simulate`` and ``limit``.
    times : number or increasing sequence
    sizes : sequence of int
        The values of n.
    step : float or callable, optional
        τ, or ``step(n)``. By default c/n, with c = 1 unless the problem is short, stiff or slow.
        ``step(n)`` may give a schedule for `pnsgd`, as ``lambda n: lambda k: 1 / (n + k)`` does.
    replicas : int
        Runs at each size whose gaps are measured. A verdict on a random algorithm takes at least 3.
        It also takes further runs, mostly at the smaller sizes, within a budget in proportion.
    limit : optional
        The claimed limit: a result, or a trajectory in any form that `compare` takes. By default
        the limit of ``problem``, as accurate as the largest size needs.
    simulate : callable, optional
        Your own algorithm in place of `pnsgd`. ``simulate(n, times, rng)`` gets a NumPy generator,
        and gives one n×n matrix for each time, with the vertices in the order of their labels.
    executor : concurrent.futures.Executor, optional
        Runs the tasks: one for each size and replica, and then groups of further runs.
    checkpoint : path, optional
        A folder that keeps each finished task, so that the same call resumes.
    rng : int or numpy.random.Generator, optional
    **options
        ``batch``, ``gradient``, ``noise``, ``scheme``, ``labels``, ``dtype`` and ``device``, for
        `pnsgd`.

    Returns
    -------
    xarray.Dataset
        ``cut_lower``, ``cut_upper`` and ``l2`` over (n, replica, time). ``gap`` is the largest
        ``cut_lower`` over time, and ``rate`` its slope in n on log axes, with the 95% interval
        ``rate_ci_low`` to ``rate_ci_high``, which is NaN if no run is random. ``l2`` should tend
        to ``l2_predicted``.
        ``attrs["verdict"]`` is ``"converges"``, ``"does not converge"`` or ``"unresolved"``.
        ``attrs["reason"]`` says why. ``floor_bound`` is an upper confidence bound on the RMS error
        of the claimed limit, and ``"converges"`` requires it to be under ``floor_margin``.
    """
    if problem is None and (simulate is None or limit is None):
        raise TypeError(
            f"problem is None, so {'simulate' if simulate is None else 'limit'} is required. Pass "
            "both simulate= and limit=, or a Problem."
        )
    problem, times = None if problem is None else require_problem(problem), study_times(times)
    sizes, replicas = as_sizes("sizes", sizes), checks.count("replicas", replicas)
    executor, n = require_executor(executor), sizes[-1]
    require_size(n, f"A matrix of sizes={sizes}")
    if executor is None:
        request = f"sizes up to {n} at {len(times)} times"
        checks.require_memory(8 * n**2 * (2 * len(times) + 12), request, "Lower either.")
    algorithm = _algorithm(problem, times, sizes, step, simulate, options)
    claimed = None if limit is None else kernels_at(limit, times, "limit", n)
    if checkpoint is not None and isinstance(algorithm, UserAlgorithm):
        algorithm.require_repeatable()
    if problem is None and isinstance(algorithm, UserAlgorithm) and claimed:
        algorithm = algorithm.spanning(claimed)
    steps = algorithm.taus if isinstance(algorithm, Pnsgd) else None
    settings = {"times": times, "sizes": sizes, "step": steps, "replicas": replicas}
    store = Checkpoint(checkpoint, "convergence_study", rng, settings)

    if limit is None:
        solve = partial(default_limit, algorithm, sizes, store.seed)
        [limit] = run_tasks("limit", {"limit": solve}, None, store)
    kernels = claimed or kernels_at(limit, times, "limit")
    reference = as_reference(problem, limit, kernels, n)
    run = partial(run_tasks, executor=executor, store=store)
    is_own = claimed is None and simulate is None
    result = _measured(algorithm, reference, sizes, replicas, run, store.seed, is_own)
    result["l2_predicted"] = "time", l2_level(limit, times)
    known = limit.attrs if isinstance(limit, xr.Dataset) else {}
    return result.assign_attrs(
        provenance(
            "convergence_study",
            problem,
            seed=store.seed,
            replicas=replicas,
            simulate=simulate,
            schedule=step if callable(step) and callable(step(n)) else None,
            confidence=CONFIDENCE,
            **options,
            **{f"limit_{name}": known.get(name) for name in _LIMIT_SETTINGS},
        )
    )


def _algorithm(
    problem: Problem | None, times: Array, sizes: list[int], step: Any, simulate: Any, options: Any
) -> Algorithm:
    options = checked_options(options, _OPTIONS, convergence_study)
    if problem is not None and simulate is None:
        steps = steps_for(step, problem, sizes, times)
        return Pnsgd(problem, times, steps, options, step_vanishes(step, steps))
    if step is not None or options:
        raise ValueError(
            f"simulate replaces pnsgd, so {next(iter(options), 'step')} would do nothing. "
            "Set it inside simulate."
        )
    return UserAlgorithm(
        problem, times, sizes, simulate, math.nan if problem is None else problem.width
    )


def _measured(
    algorithm: Algorithm,
    reference: Reference,
    sizes: list[int],
    replicas: int,
    run: Callable[..., list[xr.Dataset]],
    seed: int,
    is_own: bool,
) -> xr.Dataset:
    """Run the replicas, and then further runs until the verdict is clear or the budget is spent."""
    task = partial(replica_task, algorithm, reference, seed=seed)
    summaries, order = run_replicas(run, task, sizes, replicas, algorithm.deterministic)
    columns = {name: np.array([s[name] for s in summaries])[order] for name in _GAPS}
    columns["gap"] = columns["cut_lower"].max(axis=-1)
    evidence = MatrixEvidence(
        algorithm, reference, sizes, columns["gap"], looks_at_detail=not is_own
    )
    evidence.add(summaries)
    columns["block_difference"] = np.concatenate(evidence.differences)[order]

    def add(groups: list[tuple[int, int]]) -> None:
        tasks = {f"n{n}-group{k}": partial(group_task, algorithm, n, k, seed) for n, k in groups}
        evidence.add(run("floor", tasks))

    works = np.array([run_work(algorithm, n) for n in sizes])
    budget = Budget(sizes, replicas, works, columns["l2"][-1].mean(axis=0).max() / algorithm.width)
    judgement = budget.settle(partial(judge, evidence), add)

    dims = "n", "replica", "time", "block_x", "block_y"
    result = xr.Dataset(
        {name: (dims[: values.ndim], values) for name, values in columns.items()},
        {"n": sizes, "replica": np.arange(replicas), "time": algorithm.times},
        {"verdict": judgement.verdict, "reason": judgement.reason},
    )
    if isinstance(algorithm, Pnsgd):
        result.coords["step"] = "n", list(algorithm.taus.values())
    return result.assign(judgement.statistics | evidence.rate._asdict()).assign(
        bias=("n", evidence.bias),
        runs=("n", [len(own) for own in evidence.differences]),
        rounding_bias=evidence.rounding_bias,
        reference_error=reference.error,
        reference_solver_error=reference.solver_error,
        reference_label_error=reference.label_error,
    )
