"""The state at rest that a start leads to."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import (
    to_tolerance,
)
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.record import Record, atom_fields
from graphon_mv.limit.deterministic.stepper import Stepper
from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily, peclet
from graphon_mv.limit.fokker_planck.boundary_layers import peclet_limit, too_little_noise
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import Problem

#: The path is followed until it is this near a stable state, as a share of the box's width.
_NEAR = 0.01
#: A path that barely moves after this many steps is left to a descent of the free energy.
_PATIENCE = 2000


def solve(field: MeanField, request: Request) -> Solution:
    """The state at rest on the cells of ``field``, as a solution with one time."""
    diffusion = constant_diffusion(field.problem, "stationary")
    classes = CellClasses(field, request.tolerance / 10)
    run = partial(_run, classes, request, diffusion)
    return to_tolerance(classes, run, request.tolerance, 2e-4).fine


def constant_diffusion(problem: Problem, user: str) -> float:
    """σ²/2, refused unless σ is a positive number."""
    sigma = problem.diffusion.constant
    if sigma is None:
        raise ValueError(f"{user} needs a constant sigma, got a function. Give sigma as a number.")
    if problem.diffusion.is_zero:
        raise ValueError(f"{user} needs sigma > 0, got 0. Use gradient_flow and its objective.")
    return sigma**2 / 2


def _run(
    classes: CellClasses, request: Request, diffusion: float, accuracy: float, level: int
) -> Solution:
    _, law = _descend(classes, diffusion, _approach(classes, diffusion, accuracy, level), level)
    # The second time, the quadrature suits the drift at rest.
    return _record(request, *_descend(classes, diffusion, law.moments.T, level))


def _descend(
    classes: CellClasses, diffusion: float, moments: Tensor, level: int
) -> tuple[GibbsFamily, Gibbs]:
    family = GibbsFamily(classes, diffusion, moments, level)
    law = family.descend(family.nearest(moments), cautious=False)
    if law is None:
        raise ValueError(
            "initial leads to no stable state at rest: it stays at an unstable one, or the "
            "objective is not smooth there. Perturb initial, or follow it by simulate_limit."
        )
    return family, law


def _approach(classes: CellClasses, diffusion: float, accuracy: float, level: int) -> Tensor:
    """Moments far enough along the path that nothing is left to decide."""
    flow, limit = Flow(classes, accuracy, level), min(peclet_limit(classes) / 5, 800)
    # While the drift dwarfs the noise, the path is the gradient flow's.
    path = _until_slow(flow)
    while peclet(classes, classes.moments(flow.values, flow.weights), diffusion) > limit:
        if next(path, None) is None:
            return classes.moments(flow.values, flow.weights)
    try:
        start = flow.values, flow.weights
        solver = Galerkin(classes, accuracy, level, math.inf, start=start)
        solver.rate = max(solver.rate, flow.rate)
        return _close_in(solver, diffusion, 3 * limit)
    except TooLittleNoiseError:
        for _ in path:
            pass
        return classes.moments(flow.values, flow.weights)


def _checkpoints(stepper: Stepper) -> Iterator[float]:
    """Advance by times that grow geometrically until rest, giving how far each move went."""
    while stepper.rate:
        before = stepper.position()
        list(stepper.visit(np.array([1.3 * stepper.time + 0.5 / stepper.rate]), "To rest"))
        moved = float((stepper.position() - before).abs().max())
        yield moved
        if moved < 1e-13 or (stepper.steps > _PATIENCE and moved < _NEAR / 10):
            return


def _until_slow(flow: Flow) -> Iterator[float]:
    largest = 0.0
    for moved in _checkpoints(flow):
        yield moved
        if moved <= 1e-9 * (largest := max(largest, moved)):
            return


def _close_in(solver: Galerkin, diffusion: float, most_peclet: float) -> Tensor:
    """Follow the density until it is near a stable state, and has halved its distance to it."""
    classes, width = solver.classes, solver.classes.problem.width
    target, first_distance, first_step = None, math.inf, 0
    before = solver.moments
    for _ in _checkpoints(solver):
        moments = solver.moments
        if peclet(classes, moments, diffusion) > most_peclet:
            raise too_little_noise("the drift has grown")
        moved, before = (moments[0] - before[0]).abs().max(), moments
        if moved > 3 * _NEAR * width:
            continue
        family = GibbsFamily(classes, diffusion, moments, 0)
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
    mean, square = solver.position().T
    variance = law.covariance[:, 0, 0] / solver.radius**2
    return bool(((square - mean**2 - variance).abs() < 0.1 * variance + solver.accuracy).all())


def _record(request: Request, family: GibbsFamily, law: Gibbs) -> Solution:
    classes = family.classes
    record = Record(classes, request)
    mean_of, fields = atom_fields(classes, family.nodes, law.masses)
    walls = torch.tensor(classes.problem.box, dtype=torch.float64)
    fields["wall_lo"], fields["wall_hi"] = family.diffusion * family.density(law, walls).T
    record.add(mean_of, fields | {"log_density": law.log_density})
    return record.solution((family.nodes, law.masses))
