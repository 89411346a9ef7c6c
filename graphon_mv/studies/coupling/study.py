"""How far is each entry of PNSGD from the limit's particle that feels the same noise?"""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks, task_rng
from graphon_mv.checks import ROUNDING, Array, Seed
from graphon_mv.finite.start import vertex_count
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.clock import iterations_at
from graphon_mv.studies.common.arguments import (
    as_sizes,
    as_steps,
    require_solvable_blocks,
    study_times,
)
from graphon_mv.studies.common.estimates import CONFIDENCE, Rate
from graphon_mv.studies.coupling.shared_path import couple, require_room
from graphon_mv.tensors import plain_torch

_LONG_NAMES = {
    "gap": "pathwise gap of PNSGD from the limit's particles",
    "step_gap": "pathwise gap of PNSGD from the reflected SDE",
    "size_gap": "pathwise gap of the reflected SDE from the limit's particles",
}


@plain_torch()
def coupling_study(
    problem: Problem,
    times: Any,
    *,
    sizes: Any,
    steps: Any,
    replicas: int = 4,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
) -> xr.Dataset:
    """Measure ``√(meanᵢⱼ max_{s ≤ t} |Wᵢⱼ(s) - Xᵢⱼ(s)|²)`` as n grows and τ shrinks.

    W is PNSGD on grid labels, and Xᵢⱼ is the limit's particle at the labels of i and j, with the
    start and the Brownian path of Wᵢⱼ. Between them lies S, the reflected SDE of n×n matrices:
    W - S is due to τ alone, and S - X to n alone. The maximum runs over the saved times.

    Parameters
    ----------
    problem : Problem
        With enough noise for `solve_fokker_planck`, which gives the mean field.
    times : number or increasing sequence
        Best as multiples of every step, since W stands still between its iterates.
    sizes, steps : number or sequence
        The values of n and of τ. At each n, all steps share the start and the path.
    replicas : int
        Independent runs at each size.
    executor : concurrent.futures.Executor, optional
        Runs the tasks, one for each size.
    checkpoint : path, optional
        A folder that keeps each finished task, so that the same call resumes.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.Dataset
        ``gap`` (W - X) and ``step_gap`` (W - S) over (n, step, replica, time), and ``size_gap``
        (S - X) over (n, replica, time). ``step_rate`` is the slope of ``step_gap`` in τ at the
        largest n, and ``size_rate`` that of ``size_gap`` in n, on log axes at the last time. Each
        has a 95% interval, from ``*_ci_low`` to ``*_ci_high``. A gap that is only rounding, or
        that has one point, has the rate NaN.
    """
    problem, times = require_problem(problem), study_times(times)
    sizes, steps = as_sizes("sizes", sizes, fewest=1), _steps_within(steps, times)
    replicas, executor = checks.count("replicas", replicas), require_executor(executor)
    if executor is None:
        require_room(sizes[-1], replicas, times, len(steps))
    require_solvable_blocks(problem)
    settings = {"times": times, "sizes": sizes, "steps": steps, "replicas": replicas}
    store = Checkpoint(checkpoint, "coupling_study", rng, settings)
    tasks = {f"n{n}": partial(_gaps, problem, times, n, steps, replicas, store.seed) for n in sizes}
    result = xr.concat(run_tasks("coupling", tasks, executor, store), "n").assign_coords(n=sizes)
    last, rounding = result.isel(time=-1), 10 * ROUNDING * problem.width
    result = result.assign(
        _rate("step_rate", steps, last["step_gap"].to_numpy()[-1], rounding)
        | _rate("size_rate", sizes, last["size_gap"].to_numpy(), rounding)
    )
    result.attrs = provenance(
        "coupling_study", problem, seed=store.seed, replicas=replicas, confidence=CONFIDENCE
    )
    return result


@plain_torch()
def coupled_paths(
    problem: Problem, times: Any, *, n: int | None = None, step: float, rng: Seed = None
) -> xr.Dataset:
    """One run of PNSGD beside its two limits, from one start and on one Brownian path.

    Returns
    -------
    xarray.Dataset
        The result of `pnsgd`, with two more variables in the shape of ``weights``: ``reflected``,
        the reflected SDE of n×n matrices, and ``particles``, the limit's particle at each entry's
        labels. `coupling_study` measures the gaps between the three.
    """
    problem, times, seed = require_problem(problem), study_times(times), checks.seed_from(rng)
    n, steps = vertex_count(problem, n, "grid"), [checks.positive("step", step)]
    iterations_at(times, steps[0])
    require_room(n, 1, times, 1)
    require_solvable_blocks(problem)
    [run], reflected, particles = couple(problem, times, n, steps, 1, task_rng(seed, n))
    result = run.isel(replica=0).drop_vars("replica")
    dims = result["weights"].dims
    result = result.assign(reflected=(dims, reflected[0]), particles=(dims, particles[0]))
    result.attrs = provenance("coupled_paths", problem, seed=seed, n=n, step=steps[0])
    return result


def _steps_within(steps: Any, times: Array) -> list[float]:
    taus = as_steps(steps)
    iterations_at(times, taus[0], "steps")
    if not iterations_at(times, taus[-1])[-1]:
        raise ValueError(
            f"steps holds {taus[-1]:g}, which is longer than the whole run, to t = {times[-1]:g}. "
            "Shorten it."
        )
    return taus


def _gaps(
    problem: Problem, times: Array, n: int, steps: list[float], replicas: int, seed: int
) -> xr.Dataset:
    """All runs at one size, reduced to their gaps."""
    runs, reflected, particles = couple(problem, times, n, steps[::-1], replicas, task_rng(seed, n))
    weights = [run["weights"].to_numpy() for run in runs[::-1]]
    gaps = {
        "gap": np.array([_pathwise(w, particles) for w in weights]),
        "step_gap": np.array([_pathwise(w, reflected) for w in weights]),
        "size_gap": _pathwise(reflected, particles),
    }
    return xr.Dataset(
        {
            name: (("step", "replica", "time")[-gap.ndim :], gap, {"long_name": _LONG_NAMES[name]})
            for name, gap in gaps.items()
        },
        {"step": steps, "replica": np.arange(replicas), "time": times},
        provenance("coupling_study", problem, seed=seed, n=n),
    )


def _pathwise(first: Array, second: Array) -> Array:
    """The RMS over entries of the largest difference so far, of shape (replica, time)."""
    return np.sqrt(np.maximum.accumulate(np.square(first - second), axis=1).mean(axis=(2, 3)))


def _rate(name: str, x: list[Any], gaps: Array, rounding: float) -> dict[str, float]:
    """The mean of the replicas' own slopes, since the points of one replica may share a path."""
    rate, count = Rate(), gaps.shape[1]
    if len(x) > 1 and gaps.min() > rounding:
        slopes = np.polyfit(np.log(x), np.log(gaps), 1)[0]
        variance = slopes.var(ddof=1) / count if count > 1 else np.nan
        rate = Rate.around(slopes.mean(), variance, count - 1)
    return {key.replace("rate", name): value for key, value in rate._asdict().items()}
