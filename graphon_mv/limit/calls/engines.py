"""The engines by name. `solve_limit` documents the arguments that they share."""

from typing import Any

import torch
import xarray as xr

from graphon_mv.checks import Seed
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit import gradient_flow as flow
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, ROUGH_TOLERANCE, Call
from graphon_mv.limit.calls.driver import Engine, run
from graphon_mv.limit.calls.surrogates import FOR_NOISE
from graphon_mv.limit.equilibrium import stationary as equilibrium
from graphon_mv.limit.fokker_planck import solve as fokker_planck
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.quantiles import solve as quantiles
from graphon_mv.problem import Problem, require_problem
from graphon_mv.tensors import plain_torch


@plain_torch()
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
    """Solve dX = -DR(Γ(t))(x, y) dt + σ dB + dL⁻ - dL⁺ with Γ = E[X | x, y], by particles.

    Parameters
    ----------
    problem, times, resolution, tolerance, density, labels, observe, rng
        As in `solve_limit`. The default tolerance is 10⁻³ of the box's width.
    particles : int, optional
        The number in each cell of each replica. By default it follows from the tolerance.
    replicas : int, optional
        Independent copies, which give the error bars. By default 4, or up to 16 for few cells.
    dt : float, optional
        The longest step. It is split where it would be unstable, or could feel both walls. By
        default the steps follow from the tolerance.
    scheme : {"bridge", "mirror", "projection", "torchsde"}
        Of weak order 2, 1, ½ and 1. ``"torchsde"`` is an independent check, without local times.
    sampling : {"lattice", "independent"}, optional
        By default ``"lattice"``, whose error falls almost like 1/particles, unless with torchsde.
    paths : array of shape (tags, 2), or int
        Also follow one particle at each pair of labels, or at this many random pairs.
    device : torch.device or str

    Returns
    -------
    xarray.Dataset
        What `solve_limit` gives, and ``gamma_stderr``. The attribute ``sampling_error`` is the
        error that replicas show. Unless ``dt`` is given, ``step_error`` is the bias of the time
        steps, which they all share, and ``estimated_error`` includes both.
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
        device=device,
    )
    if tolerance is not None and (particles is not None or dt is not None):
        raise ValueError("tolerance chooses particles and dt itself. Pass either it or them.")
    chooses_cells = resolution is None and problem.initial.widths is None
    if chooses_cells and call.request.tolerance < FINE_TOLERANCE:
        raise EngineLimitError(
            f"tolerance={tolerance:g} needs millions of particles in each of hundreds of cells.",
            "Raise it, or use solve_limit.",
        )
    solver = ParticleEngine(
        call.request.times,
        particles=particles,
        replicas=replicas,
        dt=dt,
        scheme=scheme,
        sampling=sampling,
        paths=paths,
        rng=rng,
    )
    result = run(call, particle_engine(solver))
    if solver.is_fixed:
        del result.attrs["tolerance"]
    return result


@plain_torch()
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
    """Solve ∂p/∂t = -∂(b·p)/∂z + (σ²/2)·∂²p/∂z², with no flux through the walls, in each cell.

    p(t, z) is the density of X(t) given (x, y), and b is the drift, -DR(Γ(t))(x, y).

    Parameters
    ----------
    problem, times, resolution, tolerance, density, labels, observe
        As in `solve_limit`. By default the equation is solved to 10⁻⁶ of the box's width, on cells
        that are chosen for 10⁻³.

    Returns
    -------
    xarray.Dataset
        What `solve_limit` gives, and what `free_energy` and `velocity` need.

    Raises
    ------
    ValueError
        If σ is too small beside the drift, or an unstable state lets rounding decide.
    """
    call = Call(
        problem,
        times,
        FINE_TOLERANCE,
        resolution=resolution,
        tolerance=tolerance,
        density=density,
        labels=labels,
        observe=observe,
        diagnostics=True,
    )
    return run(call, FOKKER_PLANCK)


@plain_torch()
def gradient_flow(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    observe: Any = None,
) -> xr.Dataset:
    """Solve dX = -DR(Γ(t))(x, y) dt + dL⁻ - dL⁺: the limit with σ set to 0.

    Every atom of the start's law moves, and stays on a wall while the drift presses it there.
    So a `Bernoulli` start and its graphon have different flows.

    Parameters
    ----------
    problem, times, resolution, tolerance, labels, observe
        As in `solve_fokker_planck`. The problem's ``sigma`` is ignored.

    Returns
    -------
    xarray.Dataset
        The variables of `solve_fokker_planck`, but for those of a density. The local times are
        the push of the walls.
    """
    quiet = require_problem(problem).replace(sigma=0)
    call = Call(
        quiet,
        times,
        FINE_TOLERANCE,
        resolution=resolution,
        tolerance=tolerance,
        labels=labels,
        observe=observe,
        diagnostics=True,
    )
    return run(call, FLOW)


@plain_torch()
def stationary(
    problem: Problem,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    observe: Any = None,
) -> xr.Dataset:
    """The state at rest p(z) ∝ exp(-2·DR(Γ)(x, y)·z/σ²) that the start leads to.

    The limit is followed until it closes in on such a state, and Newton's method does the rest.

    Parameters
    ----------
    problem, resolution, tolerance, labels, observe
        As in `solve_fokker_planck`. The problem's ``sigma`` must be a positive number.

    Returns
    -------
    xarray.Dataset
        The variables of `solve_fokker_planck` with no time and no local times. It can be the start
        of another problem. ``stable`` says whether the state withstands every small perturbation,
        the splitting of a block included.
    """
    call = Call(
        problem,
        0,
        FINE_TOLERANCE,
        resolution=resolution,
        tolerance=tolerance,
        labels=labels,
        observe=observe,
        diagnostics=True,
    )
    equilibrium.constant_diffusion(problem, "stationary")
    return run(call, _EQUILIBRIUM).isel(time=0, drop=True)


def particle_engine(solver: ParticleEngine) -> Engine:
    """Particles, whose noise would hide the error from the labels, so others measure that."""
    return Engine("simulate_limit", solver, 800, FOR_NOISE, solver.is_fixed)


FOKKER_PLANCK = Engine("solve_fokker_planck", fokker_planck.solve, 8000, FOR_NOISE)
QUANTILES = Engine("quantiles", quantiles.solve, 8000, FOR_NOISE)
FLOW = Engine("gradient_flow", flow.solve, 800, (flow.solve_once,))
_EQUILIBRIUM = Engine("stationary", equilibrium.solve, 4000, (equilibrium.solve_once,))
