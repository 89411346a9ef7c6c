"""The limit Γ by particles."""

import math
from typing import Any

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array, Seed
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.folded_sde import FoldedSystem
from graphon_mv.limit.particles.run import Runner
from graphon_mv.limit.particles.system import ParticleSystem, Sampling
from graphon_mv.limit.particles.tolerance import default_replicas, reach_tolerance
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.datasets import density_bins, limit_dataset
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import as_times, steps_between
from graphon_mv.stepping.walls import WALL_RULES

#: The default tolerance, as a share of the box's width.
_TOLERANCE = 1e-3


def simulate_limit(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    particles: int | None = None,
    replicas: int | None = None,
    dt: float | None = None,
    tolerance: float | None = None,
    scheme: str = "bridge",
    sampling: str | None = None,
    density: bool | int = False,
    paths: Any = None,
    device: torch.device | str = "cpu",
    rng: Seed = None,
) -> xr.Dataset:
    """Solve dX = -DR(Γ(t))(x, y) dt + σ dB + dL⁻ - dL⁺ with Γ = E[X | x, y], by particles.

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    resolution : int, optional
        Equal cells a side, with labels at their midpoints. By default a start's own blocks, or 32.
    particles : int, optional
        The number in each cell of each replica. By default it follows from the tolerance.
    replicas : int, optional
        Independent copies, which give the error bars. By default 4, or up to 16 for few cells.
    dt : float, optional
        The longest step. It is split where the objective is too stiff for it, or where one step
        could feel both walls. By default the steps follow from the tolerance.
    tolerance : float, optional
        The RMS error of Γ over cells, at the worst time. By default 0.1% of the box's width.
    scheme : {"bridge", "mirror", "projection", "torchsde"}
        Of weak order 2, 1, ½ and 1. ``"torchsde"`` is an independent check, without local times.
    sampling : {"lattice", "independent"}, optional
        By default ``"lattice"``, whose error falls almost like 1/particles, unless with torchsde.
    density : bool or int
        Also give the law of X in each cell, on 64 or this many equal bins.
    paths : array of shape (tags, 2), or int
        Also follow one particle at each pair of labels, or at this many random pairs.
    device : torch.device or str
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.Dataset
        ``gamma``, ``gamma_stderr``, ``variance``, ``local_time_lo`` and ``local_time_hi`` over
        (time, x, y), and ``objective`` over time. The attribute ``sampling_error`` is the RMS of
        ``gamma_stderr`` at the worst time. Unless ``dt`` is given, ``step_error`` is the bias of
        the time steps, which error bars do not see, and ``estimated_error`` combines the two.
    """
    problem, times = require_problem(problem), as_times(times)
    cells, bins = problem.cells(resolution), density_bins(density)
    folded = checks.choice("scheme", scheme, [*WALL_RULES, "torchsde"]) == "torchsde"
    sampling = _sampling_name(sampling, folded, paths)
    if tolerance is not None and (particles is not None or dt is not None):
        raise ValueError("tolerance chooses particles and dt itself. Pass either it or them.")
    goal = (
        _TOLERANCE * problem.width if tolerance is None else checks.positive("tolerance", tolerance)
    )
    particles = None if particles is None else checks.count("particles", particles)
    if dt is not None:
        dt = checks.positive("dt", dt)
        steps_between(0, times[-1], dt)
    fixed = particles is not None and dt is not None
    replicas = default_replicas(cells) if replicas is None else checks.count("replicas", replicas)
    if replicas == 1 and not fixed:
        raise ValueError(
            "replicas=1 shows no error to steer by. Raise it, or pass particles and dt."
        )
    device, seed = devices.as_device(device), checks.seed_from(rng)
    for_runs, for_tags = np.random.default_rng(seed).spawn(2)
    tags = _tag_labels(paths, for_tags)

    field = MeanField(problem, cells, device)
    dtype = torch.float64 if folded else _particle_dtype(field, dt or times[-1] / 1000)
    rule = WALL_RULES["mirror" if folded else scheme]
    setup = Sampling(field, rule, sampling == "lattice", replicas, dtype, device, tags)
    runner = Runner(FoldedSystem if folded else ParticleSystem, setup, times, bins, for_runs)
    estimate = reach_tolerance(runner, goal, particles, dt)

    run = estimate.run
    attrs = provenance(
        "simulate_limit",
        problem,
        seed=seed,
        resolution=cells.size,
        particles=run.particles,
        replicas=replicas,
        dt=dt,
        steps=run.steps,
        tolerance=None if fixed else goal,
        scheme=scheme,
        sampling=sampling,
        density=bins or None,
        paths=len(tags) or None,
        device=device,
        sampling_error=estimate.sampling_error,
        step_error=estimate.step_error,
        estimated_error=estimate.total_error,
    )
    result = limit_dataset(
        cells, times, run.fields, objective=run.objective, law=run.law, attrs=attrs
    )
    if not len(tags):
        return result
    result = result.assign({name: (("time", "tag"), path) for name, path in run.paths.items()})
    return result.assign_coords(tag_x=("tag", tags[:, 0]), tag_y=("tag", tags[:, 1]))


def _sampling_name(sampling: str | None, folded: bool, paths: Any) -> str:
    if sampling is not None:
        checks.choice("sampling", sampling, ("lattice", "independent"))
    if folded and (sampling == "lattice" or paths is not None):
        option = "paths" if paths is not None else "sampling='lattice'"
        raise ValueError(f"scheme='torchsde' does not offer {option}. Use scheme='bridge'.")
    return sampling or ("independent" if folded else "lattice")


def _tag_labels(paths: Any, rng: np.random.Generator) -> Array:
    if paths is None:
        return np.empty((0, 2))
    labels = checks.real_array("paths", paths, decimal=True)
    if not labels.ndim:
        count = checks.count("paths", paths, minimum=0)
        checks.require_memory(200 * count, f"paths={count:,}", "Follow fewer.")
        return rng.random((count, 2))
    if labels.ndim > 2 or labels.shape[-1] != 2 or not ((labels >= 0) & (labels <= 1)).all():
        raise ValueError(
            "paths must be a number or pairs of labels in [0, 1], as in [(0.1, 0.7)], "
            f"got {checks.brief(paths)}."
        )
    return labels.reshape(-1, 2)


def _particle_dtype(field: MeanField, dt: float) -> torch.dtype:
    """float32 is twice as fast, and safe while each step's noise is far above its rounding.

    Features see X itself, and not its place in the box, so they need a box of ordinary size too.
    """
    sigma, width, (lo, hi) = field.problem.sigma, field.problem.width, field.problem.box
    noisy = not callable(sigma) and sigma * math.sqrt(dt) > 1e-4 * width
    ordinary = 0.1 <= width <= 10 and max(-lo, hi) <= 4 * width
    return torch.float32 if noisy and (ordinary or not field.entrywise) else torch.float64
