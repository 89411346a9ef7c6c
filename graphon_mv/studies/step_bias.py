"""The bias of clipping at a fixed n, as the step shrinks."""

import math
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks, task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.errors import UndefinedError
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.finite.start import vertex_count
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Pnsgd
from graphon_mv.studies.common.arguments import as_steps, checked_options, study_times
from graphon_mv.studies.common.default_step import steps_for
from graphon_mv.studies.common.estimates import (
    CONFIDENCE,
    block_means,
    fitted_rate,
    jackknife_variance,
    squared_bias,
)

_OPTIONS = "batch", "gradient", "noise", "labels", "dtype", "device"
_DEFAULT_SIZE = 64
#: The default steps are those of a default `convergence_study`, at these sizes.
_DIVISORS = [32, 64, 128, 256, 512]


def step_study(
    problem: Problem,
    times: Any,
    *,
    n: int | None = None,
    steps: Any = None,
    replicas: int = 16,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
    **options: Any,
) -> xr.Dataset:
    """Measure E[W(t) - X(t)] as τ shrinks, where W is clipped and X is the reflected SDE.

    Clipping acts like reflection in a box that is wider by c·σ·√τ at each wall, which predicts a
    bias of order √τ. X follows the bridge rule with the same τ and, for Gaussian noise, the same
    increments. So the drift's error of order τ and most of the noise cancel.

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    n : int, optional
        Vertices. By default the size of a matrix start, or 64.
    steps : sequence of float, optional
        The values of τ. By default c/32 … c/512, with the c of `convergence_study`.
    replicas : int
        Independent runs for each step, at least 3.
    executor, checkpoint, rng
        As in `convergence_study`. There is one task for each step.
    **options
        ``batch``, ``gradient``, ``noise``, ``labels``, ``dtype`` and ``device``, for `pnsgd`.

    Returns
    -------
    xarray.Dataset
        Over (step, time): ``bias``, the signed bias of the mean entry, and ``gap``, the RMS of the
        bias over 8×8 blocks, in which the two walls cannot cancel. ``predicted_bias`` and
        ``predicted_gap`` are those of the widened box, or NaN if σ is a function or the drift
        is not defined there. Each has a ``_stderr``. ``rate`` is the slope in τ of the largest
        ``gap`` on log axes, with the 95% interval ``rate_ci_low`` to ``rate_ci_high``.
    """
    problem, times = require_problem(problem), study_times(times)
    if problem.diffusion.is_zero:
        raise ValueError("problem has sigma=0, so clipping has no bias of order √τ. Add noise.")
    steps = [*steps_for(None, problem, _DIVISORS, times).values()] if steps is None else steps
    options, taus = checked_options(options, _OPTIONS, step_study), as_steps(steps)[::-1]
    n, replicas = _size(problem, n, options), checks.count("replicas", replicas, 3)
    algorithms = [Pnsgd(problem, times, {n: tau}, options) for tau in taus]
    executor, settings = require_executor(executor), {"n": n, "steps": taus, "replicas": replicas}
    store = Checkpoint(checkpoint, "step_study", rng, settings)
    tasks = {
        f"step{k}": partial(_differences, algorithm, replicas, store.seed, k)
        for k, algorithm in enumerate(algorithms)
    }
    runs = run_tasks("steps", tasks, executor, store)

    attrs = provenance(
        "step_study",
        problem,
        seed=store.seed,
        n=n,
        replicas=replicas,
        confidence=CONFIDENCE,
        **options,
    )
    result = xr.Dataset(coords={"step": taus, "time": times}, attrs=attrs)
    for prefix, name in ("", "clipped"), ("predicted_", "widened"):
        columns = np.array([_statistics(run[name].to_numpy()) for run in runs]).swapaxes(0, 1)
        for key, values in zip(("bias", "bias_stderr", "gap", "gap_stderr"), columns, strict=True):
            result[prefix + key] = ("step", "time"), values
    result["widening"] = "step", [algorithms[0].widening(tau) for tau in taus]
    worst = result.isel(time=result["gap"].argmax("time"))
    gap, error = worst["gap"].to_numpy(), worst["gap_stderr"].to_numpy()
    seen = gap > 3 * error  # The logarithm of a gap that may be 0 is noise.
    rate = fitted_rate(
        np.log(taus)[seen], np.log(gap[seen]), (error[seen] / gap[seen]) ** 2, replicas
    )
    return result.assign(rate._asdict() | {"fitted": ("step", seen)})


def _size(problem: Problem, n: int | None, options: dict[str, Any]) -> int:
    try:
        return vertex_count(problem, n, options.get("labels", "grid"))
    except TypeError:
        if n is not None:
            raise
        return _DEFAULT_SIZE


def _differences(algorithm: Pnsgd, replicas: int, seed: int, index: int) -> xr.Dataset:
    """Block means of clipped minus reflected, and of reflected in the widened box minus that."""
    problem, times, [(n, tau)] = algorithm.problem, algorithm.times, algorithm.taus.items()

    def blocks(model: Problem, replica: int, **changes: Any) -> Array:
        rng = task_rng(seed, index, replica)
        run = pnsgd(model, times, n=n, step=tau, rng=rng, **algorithm.options | changes)
        return block_means(run["weights"].to_numpy().astype(np.float64), run["width"].to_numpy())

    def stack(model: Problem, **changes: Any) -> Array:
        return np.array([blocks(model, replica, **changes) for replica in range(replicas)])

    reflected = stack(problem, scheme="bridge", noise="gaussian")
    (lo, hi), extra = problem.box, algorithm.widening(tau)
    widened = np.full_like(reflected, np.nan)
    if not math.isnan(extra):
        with suppress(UndefinedError):  # The drift may not be defined that far out.
            wider = problem.replace(box=(lo - extra, hi + extra))
            widened = stack(wider, scheme="bridge", noise="gaussian")
    dims = "replica", "time", "block_x", "block_y"
    return xr.Dataset(
        {"clipped": (dims, stack(problem) - reflected), "widened": (dims, widened - reflected)},
        {"time": times},
        provenance(
            "step_study", problem, seed=seed, n=n, step=tau, dtype=algorithm.options.get("dtype")
        ),
    )


def _statistics(differences: Array) -> tuple[Array, ...]:
    """The mean and the RMS of the bias at each time, each followed by its standard error."""

    def gap(samples: Array) -> Array:
        return np.sqrt(np.maximum(squared_bias(samples), 0))

    means = differences.mean(axis=(-2, -1))
    stderr = means.std(axis=0, ddof=1) / math.sqrt(len(means))
    # Where the gap is within noise of 0, its square root has the error of the square's own root.
    spread = np.sqrt(jackknife_variance(squared_bias, differences))
    rms = gap(differences)
    return means.mean(axis=0), stderr, rms, np.sqrt(rms**2 + spread) - rms
