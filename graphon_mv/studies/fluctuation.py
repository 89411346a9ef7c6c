"""The central limit theorem, checked against replicas of the finite system."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks, task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.problem import Problem, require_problem
from graphon_mv.response.fluctuations import fluctuations, predicted_variance
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Pnsgd
from graphon_mv.studies.common.arguments import as_sizes, checked_options, study_times
from graphon_mv.studies.common.default_step import steps_for

_OPTIONS = "noise", "scheme", "dtype", "device"
#: The replicas of one task.
_GROUP = 128
#: The test of normality needs 20 samples.
_FEWEST_REPLICAS = 20


def fluctuation_study(
    problem: Problem,
    times: Any,
    *,
    observe: Any = None,
    sizes: Any = (16, 32, 64),
    step: float | Callable[[int], Any] | None = None,
    replicas: int = 512,
    labels: str = "grid",
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
    **options: Any,
) -> xr.Dataset:
    """Measure the variance and the shape of the law of F(W⁽ⁿ⁾(t)), beside those of `fluctuations`.

    Parameters
    ----------
    problem, times, observe
        As in `fluctuations`.
    sizes : sequence of int
        The values of n.
    step, executor, checkpoint, rng
        As in `convergence_study`.
    replicas : int
        Runs at each size, at least 20. A variance is then measured to about √(2/replicas).
    labels : {"grid", "random"}
    **options
        ``noise``, ``scheme``, ``dtype`` and ``device``, for `pnsgd`. Gaussian noise is reflected by
        default, since clipping adds a bias of order √τ.

    Returns
    -------
    xarray.Dataset
        Over (observable, n, time): the measured ``variance``, the ``predicted_variance``, and their
        ``ratio``, which tends to 1; ``bias``, the replicas' mean less the limit; ``skewness``,
        ``excess_kurtosis``, and the ``normality_pvalue`` of D'Agostino and Pearson's test on them.
        ``variance``, ``ratio`` and ``bias`` have a ``_stderr``. ``value`` holds each replica's F,
        and the variables of `fluctuations` are there too.
    """
    problem, times = require_problem(problem), study_times(times)
    sizes, executor = as_sizes("sizes", sizes, fewest=1, smallest=2), require_executor(executor)
    replicas = checks.count("replicas", replicas, _FEWEST_REPLICAS)
    options = checked_options(options, _OPTIONS, fluctuation_study)
    if options.get("noise", "gaussian") == "gaussian":
        options.setdefault("scheme", "bridge")
    limit = fluctuations(problem, times, observe=observe, labels=labels)
    predicted = predicted_variance(limit, xr.DataArray(sizes, {"n": sizes}), labels)
    steps = steps_for(step, problem, sizes, times)
    recorded = {"labels": labels, "observe": observe, "keep_weights": False}
    algorithm = Pnsgd(problem, times, steps, options | recorded)
    settings = {"sizes": sizes, "replicas": replicas, "step": algorithm.taus}
    store = Checkpoint(checkpoint, "fluctuation_study", rng, settings)
    groups = np.array_split(range(replicas), -(-replicas // _GROUP))
    tasks = {
        f"n{n}-group{k}": partial(_group, algorithm, n, len(group), store.seed, k)
        for n in sizes
        for k, group in enumerate(groups)
    }
    runs = run_tasks("fluctuations", tasks, executor, store)

    values = np.array(
        [np.concatenate([run[name] for run in runs]) for name in limit["observable"].to_numpy()]
    ).reshape(-1, len(sizes), replicas, len(times))
    dims = "observable", "n", "time"
    result = limit.assign_coords(n=sizes, step=("n", list(algorithm.taus.values())))
    result = result.assign({name: (dims, found) for name, found in _moments(values).items()})
    result["value"] = ("observable", "n", "replica", "time"), values
    result["bias"] = result["value"].mean("replica") - limit["mean"]
    result["predicted_variance"] = predicted.transpose(*dims)
    for suffix in "", "_stderr":
        result[f"ratio{suffix}"] = result[f"variance{suffix}"] / predicted.where(predicted > 0)
    result.attrs = provenance(
        "fluctuation_study",
        problem,
        seed=store.seed,
        replicas=replicas,
        labels=labels,
        **{name: limit.attrs[name] for name in ("observe", "estimated_error")},
        **options,
    )
    return result


def _group(algorithm: Pnsgd, n: int, runs: int, seed: int, index: int) -> xr.Dataset:
    return algorithm.run(n, task_rng(seed, n, index), replicas=runs).drop_dims(["x", "y"])


def _moments(values: Array) -> dict[str, Array]:
    """The statistics of samples along axis 2. Where all are equal, the law has no shape."""
    count, samples = values.shape[2], np.moveaxis(values - values[:, :, :1], 2, -1)
    variance, varies = samples.var(axis=-1, ddof=1), samples.any(axis=-1)
    skewness, kurtosis, pvalue = np.full((3, *variance.shape), np.nan)
    if varies.any():
        skewness[varies] = stats.skew(samples[varies], axis=-1)
        kurtosis[varies] = stats.kurtosis(samples[varies], axis=-1)
        pvalue[varies] = stats.normaltest(samples[varies], axis=-1).pvalue
    spread = np.sqrt(np.nan_to_num(kurtosis) / count + 2 / (count - 1))
    return {
        "variance": variance,
        "variance_stderr": variance * spread,
        "bias_stderr": np.sqrt(variance / count),
        "skewness": skewness,
        "excess_kurtosis": kurtosis,
        "normality_pvalue": pvalue,
    }
