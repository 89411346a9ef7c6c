"""The calls that give the limit. Each hands an engine to `limit_result`."""

from typing import Any

import torch
import xarray as xr

from graphon_mv.checks import Seed
from graphon_mv.limit import gradient_flow as flow
from graphon_mv.limit.equilibrium import stationary as equilibrium
from graphon_mv.limit.fokker_planck import solve as fokker_planck
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.result import limit_result
from graphon_mv.problem import Problem, require_problem
from graphon_mv.stepping.clock import as_times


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
    labels: Any = None,
    observe: Any = None,
    device: torch.device | str = "cpu",
    rng: Seed = None,
) -> xr.Dataset:
    """Solve dX = -DR(Γ(t))(x, y) dt + σ dB + dL⁻ - dL⁺ with Γ = E[X | x, y], by particles."""
    problem, times = require_problem(problem), as_times(times)
    if tolerance is not None and (particles is not None or dt is not None):
        raise ValueError("tolerance chooses particles and dt itself. Pass either it or them.")
    engine = ParticleEngine(
        times,
        particles=particles,
        replicas=replicas,
        dt=dt,
        scheme=scheme,
        sampling=sampling,
        paths=paths,
        rng=rng,
    )
    result = limit_result(
        "simulate_limit",
        engine,
        problem,
        times,
        resolution,
        tolerance,
        1e-3,
        density,
        labels,
        observe,
        device,
    )
    if engine.is_fixed:
        del result.attrs["tolerance"]
    return result


def solve_fokker_planck(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    density: bool | int = False,
    labels: Any = None,
    observe: Any = None,
) -> xr.Dataset:
    """Solve the Fokker-Planck equation of each cell."""
    return limit_result(
        "solve_fokker_planck",
        fokker_planck.solve,
        require_problem(problem),
        as_times(times),
        resolution,
        tolerance,
        1e-6,
        density,
        labels,
        observe,
    )


def gradient_flow(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    observe: Any = None,
) -> xr.Dataset:
    """Solve the limit with σ set to 0."""
    return limit_result(
        "gradient_flow",
        flow.solve,
        require_problem(problem).replace(sigma=0),
        as_times(times),
        resolution,
        tolerance,
        1e-6,
        False,
        labels,
        observe,
    )


def stationary(
    problem: Problem,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    observe: Any = None,
) -> xr.Dataset:
    """The state at rest that the start leads to."""
    equilibrium.constant_diffusion(require_problem(problem), "stationary")
    return limit_result(
        "stationary",
        equilibrium.solve,
        problem,
        as_times(0),
        resolution,
        tolerance,
        1e-6,
        False,
        labels,
        observe,
    ).isel(time=0, drop=True)
