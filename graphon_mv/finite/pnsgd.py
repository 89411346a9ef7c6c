"""Projected noisy stochastic gradient descent on a symmetric n×n matrix."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Seed
from graphon_mv.finite.callbacks import Observer, user_gradient
from graphon_mv.finite.iteration import Iteration
from graphon_mv.finite.record import NAMES, Record
from graphon_mv.finite.start import generators, places_and_labels, start_matrices, vertex_count
from graphon_mv.native.twins import job_of
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.problem import Problem, require_problem
from graphon_mv.progress import progress
from graphon_mv.results.observers import checked_observers
from graphon_mv.results.provenance import provenance, storable
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import Clock, as_times
from graphon_mv.stepping.matrix_step import matrices_at, named_scheme
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.rounding import refuse_coarse_dtype
from graphon_mv.tensors import plain_torch

#: Replicas run in groups of about this many entries, which fit a CPU's cache or fill a GPU.
_GROUP_ENTRIES = {"cpu": 2**18, "cuda": 2**26}
#: Nine float64 copies of each matrix, which is a generous count of a step's temporaries.
_WORKING_BYTES_PER_ENTRY = 72
#: Observers are tried on the start, so that a faulty one fails early. The objective's value costs
#: several steps, so it is tried only if more steps than this come before the first save.
_FEW_ITERATIONS = 128


@plain_torch()
def pnsgd(
    problem: Problem,
    times: Any,
    *,
    n: int | None = None,
    step: float | Callable[[int], float],
    batch: int | None = None,
    gradient: Callable[..., Any] | None = None,
    noise: str = "gaussian",
    scheme: str = "projection",
    labels: Any = "grid",
    replicas: int | None = None,
    observe: Mapping[str, Observer] | None = None,
    keep_weights: bool = True,
    bm: Any = None,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str = "cpu",
    rng: Seed = None,
) -> xr.Dataset:
    """Run W ← clip(W - τ·g + σ·√τ·Z), and report the last iterate at or before each time t.

    g is DR(W) or an unbiased estimate of it. Z is symmetric, with independent entries of variance
    1 on and above the diagonal. With σ = 0 this is projected (stochastic) gradient descent.
    A problem's ``drift`` adds τ·drift(t, W, W).

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    n : int
        Vertices. By default the size of a matrix start, or the number of given labels.
    step : float or callable
        τ, or a schedule τₖ = ``step(k)`` for k = 0, 1, …. Iterate k is at time τ₀ + … + τₖ₋₁.
    batch : int, optional
        Estimate DR from this many sampled vertices.
    gradient : callable, optional
        Your own estimate of DR = n²·∇R: ``gradient(W, rng)`` or ``gradient(W)``, of an n×n tensor
        and a NumPy generator. Its result is symmetrised.
    noise : {"gaussian", "rademacher", "uniform"}
    scheme : {"projection", "bridge", "mirror"}
        ``"bridge"`` reflects in place of clipping, which gives the finite-n reflected SDE.
    labels : {"grid", "random"} or array of shape (n,)
        Where the start is evaluated. Vertices are sorted by label. A run that goes on from an
        earlier one of the same size keeps its vertices and their labels.
    replicas : int, optional
        Independent runs, under a leading ``replica`` dimension.
    observe : mapping, optional
        Names of scalars to record, each an objective or a function of the n×n tensor.
    keep_weights : bool
        Whether to store the matrices.
    bm : torchsde Brownian object, optional
        Drives the noise. It has shape (n, n) or (replicas, n, n), and its upper triangle is used.
    dtype : {torch.float64, torch.float32}
    device : torch.device or str
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.Dataset
        ``weights`` over (time, x, y), and any ``objective`` and each observed name over time.
    """
    problem, times = require_problem(problem), as_times(times)
    clock = Clock(step, times[-1])
    iterations, n = clock.iterations(times), vertex_count(problem, n, labels)
    runs = 1 if replicas is None else checks.count("replicas", replicas)
    named = named_scheme(scheme, noise, problem.box, not problem.diffusion.is_zero)
    batch = None if batch is None else checks.count("batch", batch)
    observers = problem.observed | checked_observers(observe, NAMES)
    _refuse_conflicts(problem, batch, gradient, noise, bm)
    sigma = problem.diffusion.constant or 0
    refuse_coarse_dtype(dtype, problem.box, sigma, clock.shortest, iterations[-1])
    device, seed = devices.as_device(device, dtype), checks.seed_from(rng)
    group = runs if bm is not None else _group_size(runs, n, device)
    shape, kept_as = (runs, len(times), n, n), dtype if keep_weights else None
    _require_memory(shape, kept_as, len(observers), group, device)

    for_labels, for_start, for_gradient, for_noise = generators(problem.initial, seed, runs, 4)
    places, recorded = places_and_labels(problem.initial, labels, n, runs, for_labels)
    starts, record = problem.initial.for_replicas(runs), Record(observers, shape, kept_as)
    objective = problem.objective or problem.drift.potential
    end = min(times[-1], clock.times(iterations)[-1])
    in_all = int(iterations[-1]) * -(-runs // group)
    with progress("pnsgd", in_all) as bar, job_of(in_all):
        for first in range(0, runs, group):
            these = slice(first, first + group)
            own = places if places.ndim == 1 else places[these]
            w = torch.from_numpy(start_matrices(problem, starts[these], own, for_start))
            w = w.to(device, dtype).contiguous()
            devices.keep_freed_memory(w)
            if first == 0 and iterations[0]:
                record.rehearse(w, observers if iterations[0] > _FEW_ITERATIONS else observe or ())
            increments = None if bm is None else Increments(bm, w, 0, end)
            matrices = matrices_at(w, replace(named, increments=increments), for_noise)
            slope: Callable[[torch.Tensor], Slope]
            if gradient is None:
                slope = Gradient(objective, w, batch, for_gradient)
            else:
                slope = user_gradient(gradient, objective, for_gradient)
            state = Iteration(problem, matrices, slope, named.rule, clock)
            for k, iteration in enumerate(iterations.tolist()):
                state.run_to(iteration, bar)
                record.take(these, k, w)

    attrs = provenance(
        "pnsgd",
        problem,
        seed=seed,
        n=n,
        step=clock.constant or step,
        batch=batch,
        gradient=gradient,
        noise=noise,
        scheme=scheme,
        labels=labels if isinstance(labels, str) else "given",
        replicas=replicas and runs,
        observe=", ".join(f"{name}={storable(observers[name])}" for name in observe or ()) or None,
        keep_weights=bool(keep_weights),
        bm=None if bm is None else type(bm).__name__,
        dtype=dtype,
        device=device,
    )
    result = record.dataset(times, iterations, recorded, attrs)
    return result.isel(replica=0).drop_vars("replica") if replicas is None else result


def _refuse_conflicts(
    problem: Problem, batch: int | None, gradient: Any, noise: str, bm: Any
) -> None:
    if problem.objective is None and (batch is not None or gradient is not None):
        raise ValueError(
            f"{'batch' if batch else 'gradient'} estimates DR, but problem has no objective, and "
            "its drift is always computed exactly. Leave it out."
        )
    if batch is not None and gradient is not None:
        raise ValueError("batch and gradient each choose the estimate of DR. Pass only one.")
    if noise != "gaussian" and bm is not None:
        raise ValueError(f"bm is Brownian, so noise={noise!r} cannot apply. Drop one of them.")


def _group_size(replicas: int, n: int, device: torch.device) -> int:
    return min(replicas, max(1, _GROUP_ENTRIES.get(device.type, 1) // n**2))


def _require_memory(
    shape: tuple[int, ...],
    dtype: torch.dtype | None,
    scalars: int,
    group: int,
    device: torch.device,
) -> None:
    replicas, saves, n, _ = shape
    kept = replicas * (saves * (n**2 * (dtype.itemsize if dtype else 0) + 8 * scalars) + 8 * n)
    working = _WORKING_BYTES_PER_ENTRY * group * n**2
    request = f"n={n} with {replicas} replicas at {saves} times"
    remedy = "Lower n, save fewer times, or pass keep_weights=False with observe=."
    checks.require_memory(kept + working, request, remedy)
    devices.require_memory(device, working, request, remedy)
