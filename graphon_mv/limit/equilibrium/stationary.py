"""The state at rest that a start leads to."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import Lumps
from graphon_mv.limit.deterministic.error_control import DEFAULT_TOLERANCE, Stepper, refine
from graphon_mv.limit.deterministic.record import Snapshots, atom_fields
from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily, peclet
from graphon_mv.limit.fokker_planck.boundary_layers import TooLittleNoise, peclet_limit
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.gradient_flow import Flow
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance

#: The path is followed until it is this near a stable state, as a share of the box's width.
_NEAR = 0.01
#: A path that barely moves after this many steps is left to a descent of the free energy.
_PATIENCE = 2000


def stationary(problem: Problem, *, resolution: int | None = None) -> xr.Dataset:
    """The state p(z) ∝ exp(-2·DR(Γ)(x, y)·z/σ²) that the start leads to, to 10⁻⁶·(hi - lo).

    The limit is followed until it closes in on a stable state, and Newton's method does the rest.
    Where σ is too small for `solve_fokker_planck`, the path followed is that of `gradient_flow`.

    Parameters
    ----------
    problem : Problem
        Its ``sigma`` must be a positive number.
    resolution : int, optional
        Cells a side. By default the start's own blocks, or 32 for a function.

    Returns
    -------
    xarray.Dataset
        ``gamma`` and ``variance`` over (x, y), ``objective``, the law, and what `free_energy` and
        `velocity` need. It can be the start of another problem.
    """
    diffusion = constant_diffusion(require_problem(problem), "stationary")
    lumps = Lumps(MeanField(problem, problem.cells(resolution)), DEFAULT_TOLERANCE / 10)

    def gap(coarse: Snapshots, fine: Snapshots) -> float:
        return fine.gaps(coarse, "gamma").max() / problem.width

    run, error = refine(lumps, partial(_run, lumps, diffusion), gap, DEFAULT_TOLERANCE, 2e-4)
    attrs = provenance(
        "stationary",
        problem,
        resolution=lumps.cells.size,
        tolerance=DEFAULT_TOLERANCE * problem.width,
        estimated_error=error * problem.width,
    )
    return run.dataset(attrs).isel(time=0, drop=True)


def constant_diffusion(problem: Problem, user: str) -> float:
    """σ²/2, refused unless σ is a positive number."""
    if callable(problem.sigma):
        raise ValueError(f"{user} needs a constant sigma, got a function. Give sigma as a number.")
    if problem.sigma == 0:
        raise ValueError(f"{user} needs sigma > 0, got 0. Use gradient_flow and its objective.")
    return problem.sigma**2 / 2


def _run(lumps: Lumps, diffusion: float, accuracy: float, level: int) -> Snapshots:
    _, law = _descend(lumps, diffusion, _approach(lumps, diffusion, accuracy, level), level)
    # The second time, the quadrature suits the drift at rest.
    return _record(*_descend(lumps, diffusion, law.moments.T, level))


def _descend(
    lumps: Lumps, diffusion: float, moments: Tensor, level: int
) -> tuple[GibbsFamily, Gibbs]:
    family = GibbsFamily(lumps, diffusion, moments, level)
    law = family.descend(family.nearest(moments), cautious=False)
    if law is None:
        raise ValueError(
            "initial leads to no stable state at rest: it stays at an unstable one, or the "
            "objective is not smooth there. Perturb initial, or follow it by simulate_limit."
        )
    return family, law


def _approach(lumps: Lumps, diffusion: float, accuracy: float, level: int) -> Tensor:
    """Moments far enough along the path that nothing is left to decide."""
    flow, limit = Flow(lumps, accuracy, level), min(peclet_limit(lumps) / 5, 800)
    # While the drift dwarfs the noise, the path is the gradient flow's.
    path = _until_slow(flow)
    while peclet(lumps, lumps.moments(flow.values, flow.weights), diffusion) > limit:
        if next(path, None) is None:
            return lumps.moments(flow.values, flow.weights)
    try:
        start = flow.values, flow.weights
        solver = Galerkin(lumps, accuracy, level, math.inf, start=start)
        solver.pace = max(solver.pace, flow.pace)
        return _close_in(solver, diffusion, 3 * limit)
    except TooLittleNoise:
        for _ in path:
            pass
        return lumps.moments(flow.values, flow.weights)


def _checkpoints(stepper: Stepper) -> Iterator[float]:
    """Advance by times that grow geometrically until rest, giving how far each move went."""
    while stepper.pace and not stepper.resting:
        before = stepper.outline()
        list(stepper.visit(np.array([1.3 * stepper.time + 0.5 / stepper.pace]), "To rest"))
        moved = float((stepper.outline() - before).abs().max())
        yield moved
        if stepper.steps > _PATIENCE and moved < _NEAR / 10:
            return


def _until_slow(flow: Flow) -> Iterator[float]:
    largest = 0.0
    for moved in _checkpoints(flow):
        yield moved
        if moved <= 1e-9 * (largest := max(largest, moved)):
            return


def _close_in(solver: Galerkin, diffusion: float, most_peclet: float) -> Tensor:
    """Follow the density until it is near a stable state, and has halved its distance to it."""
    lumps, width = solver.lumps, solver.lumps.problem.width
    target, first_distance, first_step = None, math.inf, 0
    before = solver.moments
    for _ in _checkpoints(solver):
        moments = solver.moments
        if peclet(lumps, moments, diffusion) > most_peclet:
            raise TooLittleNoise("the drift has grown")
        moved, before = (moments[0] - before[0]).abs().max(), moments
        if moved > 3 * _NEAR * width:
            continue
        family = GibbsFamily(lumps, diffusion, moments, 0)
        law = family.descend(family.nearest(moments), cautious=True)
        if law is None:
            target = None
            continue
        distance = float((law.moments[:, 0] - moments[0]).abs().max()) / width
        if target is None or (law.moments[:, 0] - target).abs().max() > 1e-4 * width:
            target, first_distance, first_step = law.moments[:, 0], distance, solver.steps
        elif distance < min(_NEAR, first_distance / 2 + solver.accuracy) and (
            _has_spread(solver, law) or solver.steps > first_step + _PATIENCE / 20
        ):
            return law.moments.T
    return solver.moments


def _has_spread(solver: Galerkin, law: Gibbs) -> bool:
    """Whether the density is near the law in its variance too: Γ can pause while it spreads."""
    mean, square = solver.outline().T
    variance = law.covariance[:, 0, 0] / solver.radius**2
    return bool(((square - mean**2 - variance).abs() < 0.1 * variance + solver.accuracy).all())


def _record(family: GibbsFamily, law: Gibbs) -> Snapshots:
    lumps = family.lumps
    run = Snapshots(lumps, np.zeros(1))
    moments, fields = atom_fields(lumps, family.nodes, law.masses)
    walls = torch.tensor(lumps.problem.box, dtype=torch.float64)
    fields["wall_lo"], fields["wall_hi"] = family.diffusion * family.density(law, walls).T
    run.add(moments, fields | {"log_density": law.log_density})
    run.law = family.nodes, law.masses
    return run
