"""The limit by whichever engine gets there soonest."""

from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from graphon_mv.checks import Seed
from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.limit.call import ROUGH_TOLERANCE, Call
from graphon_mv.limit.driver import Engine, run, run_block_model
from graphon_mv.limit.engines import FLOW, FOKKER_PLANCK, particle_engine
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import Problem
from graphon_mv.tensors import plain_torch

#: Seconds that particles typically take at a small σ, on up to a thousand cells, to 10⁻³.
_PARTICLE_SECONDS = 2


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

    It runs `gradient_flow` at σ = 0, `solve_fokker_planck` where that is quick, and otherwise
    `simulate_limit`. The attribute ``engine`` says which.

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
    if not call.problem.diffusion.is_zero:
        order = [(FOKKER_PLANCK, True), (particles, False), (FOKKER_PLANCK, False)]
    else:  # The flow has no density to give.
        order = [(FLOW, False), (particles, False)][bool(call.request.bins) :]
    return replace(particles, name="solve_limit", solve=partial(_in_turn, order))


def _in_turn(order: list[tuple[Engine, bool]], field: MeanField, request: Request) -> Solution:
    """The first engine that can. One marked True gives way once particles would be sooner."""
    # Particles cost 1/tolerance in number, and about its root in steps.
    seconds = (
        _PARTICLE_SECONDS
        * max(1, field.cells.count / 1000)
        * (ROUGH_TOLERANCE / request.tolerance) ** 1.5
    )
    faults = {}
    for engine, gives_way in order:
        work = min(seconds, request.most_work) if gives_way else request.most_work
        try:
            solution = engine.solve(field, replace(request, most_work=work))
        except EngineLimitError as error:
            # What rounding decides, sampling noise decides too.
            if isinstance(error, UnstableStateError) and engine.name != "simulate_limit":
                raise
            faults[engine.name] = error.fault
            continue
        solution.attrs["engine"] = engine.name
        return solution
    raise EngineLimitError(
        "No engine reaches this tolerance. " + " ".join(f"{k}: {v}" for k, v in faults.items()),
        "Loosen tolerance, or ask for earlier times.",
    )
