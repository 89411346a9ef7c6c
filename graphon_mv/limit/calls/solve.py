"""The limit by whichever engine gets there soonest."""

from functools import partial
from typing import Any

import xarray as xr

from graphon_mv.checks import Seed
from graphon_mv.limit.calls.arguments import ROUGH_TOLERANCE, Call
from graphon_mv.limit.calls.driver import Engine, run, run_block_model
from graphon_mv.limit.calls.engines import FLOW, FOKKER_PLANCK, QUANTILES, particle_engine
from graphon_mv.limit.calls.race import race
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.problem import Problem
from graphon_mv.tensors import plain_torch


@plain_torch()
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
    """Solve dX = -DR(Γ(t))(x, y) dt + σ dB + dL⁻ - dL⁺, with Γ = E[X | x, y].

    It runs `gradient_flow` at σ = 0, and `solve_fokker_planck` where that is quick. Otherwise it
    runs `simulate_limit`, or follows the quantiles of each cell's law. The attribute ``engine``
    says which.

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
        When to save. The run starts at 0.
    resolution : int, optional
        Solve the block model on this many equal cells a side. By default a start keeps its own
        blocks, and a function gets the cells that the tolerance needs.
    tolerance : float, optional
        For the RMS error over cells, at the worst time, of everything that is returned. By default
        10⁻³ of the box's width. Without ``resolution`` it covers the error from the labels.
    labels : sequence of float, optional
        Also give ``gamma_at``: Γ at each pair of exactly these labels.
    observe : mapping, optional
        Names for objectives. Each adds ``name`` and ``name_error`` over time.
    density : bool or int
        Also give the law of X in each cell, on 64 or this many equal bins.
    rng : int or numpy.random.Generator, optional
        Used only if particles run.

    Returns
    -------
    xarray.Dataset
        ``gamma``, ``variance``, ``local_time_lo`` and ``local_time_hi`` over (time, x, y),
        ``objective`` and ``objective_error`` over time, and the last law. The attribute
        ``estimated_error`` is in the units of ``tolerance``, and ``label_error`` is the error in Γ
        that comes from having finitely many cells.

    Examples
    --------
    >>> problem = Problem(triangle() - edge(), ripple, sigma=0.25, box=(0, 1))
    >>> limit = solve_limit(problem, 1, labels=[0.3, 0.7], tolerance=1e-6)
    """
    call = Call(
        problem,
        times,
        ROUGH_TOLERANCE,
        resolution=resolution,
        tolerance=tolerance,
        density=density,
        labels=labels,
        observe=observe,
    )
    return run(call, _soonest(call, rng))


@plain_torch()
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
    call = Call(
        problem, times, ROUGH_TOLERANCE, resolution=resolution, tolerance=tolerance, density=density
    )
    return run_block_model(call, _soonest(call, rng))


def _soonest(call: Call, rng: Seed) -> Engine:
    particles = particle_engine(ParticleEngine(call.request.times, rng=rng))
    solve = partial(race, FOKKER_PLANCK, particles, second=QUANTILES)
    surrogates = particles.surrogates
    if call.problem.diffusion.is_zero:
        # The flow has no density to give, and the first surrogate needs noise.
        solve = partial(race, None if call.request.bins else FLOW, particles)
        surrogates = surrogates[1:]
    return Engine("solve_limit", solve, particles.bytes_per_cell, surrogates)
