"""The limit without sampling."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import (
    shaken,
    to_tolerance,
)
from graphon_mv.limit.deterministic.record import MeanOf, Record, atom_fields
from graphon_mv.limit.fokker_planck.boundary_layers import (
    modes_to_leave_walls,
    refuse_thin_layers,
    scales,
    too_little_noise,
)
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.legendre import gauss_rule, positive_rule
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution


def solve(field: MeanField, request: Request) -> Solution:
    """The densities on the cells of ``field``, to the request's tolerance."""
    classes, run = _prepared(field, request)
    # Fitted so that the first two runs usually agree.
    accuracy = min(40 * request.tolerance**1.15, 1e-3)
    coarse, fine, *_ = to_tolerance(classes, run, request.tolerance, accuracy)
    fine.variables["density_error"] = "time", _diagnostic_gaps(coarse, fine)
    return fine


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes, run = _prepared(field, request)
    return shaken(classes, 1, partial(run, min(40 * request.tolerance**1.15, 1e-3), 0))


def _prepared(
    field: MeanField, request: Request
) -> tuple[CellClasses, Callable[[float, int], Solution]]:
    if field.problem.diffusion.is_zero:
        raise too_little_noise("it is 0, so there is no density")
    classes = CellClasses(field, request.tolerance / 10)
    speed, diffusion = scales(classes, *classes.atoms(16, 1e-3))
    if diffusion:  # A σ that rises from 0 is judged on the way.
        refuse_thin_layers(classes, speed, diffusion, 0, request.times[-1])
    fewest = modes_to_leave_walls(classes, request.times, request.tolerance)
    return classes, partial(_run, classes, request, fewest)


def _run(
    classes: CellClasses, request: Request, fewest: float, accuracy: float, level: int
) -> Solution:
    record, times, bins = Record(classes, request), request.times, request.bins
    first_time = times[times > 0].min(initial=math.inf)
    solver = Galerkin(classes, accuracy, level, first_time, fewest=fewest, sharp=bins > 0)
    for t in solver.visit(times, "Fokker-Planck"):
        record.add(*(_density_fields(solver, bins) if t else _start_fields(solver, bins)))
    run = record.solution(_last_law(solver), steps=solver.steps, modes=solver.most_modes)
    for name in "local_time_lo", "local_time_hi":
        run.fields[name] = np.maximum.accumulate(run.fields[name].clip(min=0))
    return run


def _density_fields(solver: Galerkin, bins: int) -> tuple[MeanOf, dict[str, Tensor]]:
    basis, radius = solver.basis, solver.radius
    mean, square = (solver.density @ basis.powers).T
    at_walls = (solver.density @ basis.at(mean.new_tensor([-1, 1]))).clamp_(min=0)
    nodes, weights = basis.rule
    p = (solver.density @ basis.at(nodes)).clamp_(min=1e-300)
    fields = {
        "variance": radius**2 * (square - mean**2).clamp_(min=0),
        "drift": solver.drift,
        "log_density": p.log().mul_(p) @ weights - math.log(radius),
    }
    fields["local_time_lo"], fields["local_time_hi"] = solver.local_times
    fields["wall_lo"], fields["wall_hi"] = (radius * solver.diffusion * at_walls).T
    if bins:
        masses = (solver.density @ basis.bin_masses(bins)).clamp_(min=0)
        fields["density"] = masses * (bins / (2 * radius) / masses.sum(dim=1, keepdim=True))
    return solver.mean_of, fields


def _start_fields(solver: Galerkin, bins: int) -> tuple[MeanOf, dict[str, Tensor]]:
    """The fields at t = 0, from the start's own atoms."""
    problem, values, weights = solver.classes.problem, solver.values, solver.weights
    mean_of, fields = atom_fields(solver.classes, values, weights)
    fields["log_density"] = torch.full_like(fields["variance"], math.inf)
    for side, wall in zip(("lo", "hi"), problem.box, strict=True):
        fields[f"local_time_{side}"] = zeros = torch.zeros_like(fields["variance"])
        # Atoms that only stand for a law do not tell its density at a wall.
        elsewhere = zeros if solver.classes.field.start.is_atomic else zeros + math.nan
        on_wall = ((values == wall) & (weights > 0)).any(dim=1)
        fields[f"wall_{side}"] = elsewhere.masked_fill(on_wall, math.inf)
    if bins:
        index = ((values - problem.box[0]) * (bins / problem.width)).long().clamp_(0, bins - 1)
        masses = values.new_zeros(len(values), bins).scatter_add_(1, index, weights)
        fields["density"] = masses * (bins / problem.width)
    return mean_of, fields


def _last_law(solver: Galerkin) -> tuple[Tensor, Tensor]:
    """Gauss nodes, whose weights give back every coefficient of the density."""
    if not solver.time:
        values, order = solver.values.sort(dim=1)
        return values, solver.weights.gather(1, order)
    fewest = 128 if solver.classes.cells.size < 200 else 64
    nodes, weights = gauss_rule(max(2 * solver.basis.modes, fewest))
    masses = solver.density @ (solver.basis.at(nodes) * weights)
    # A density too sharp for the modes has true moments, but is far from positive.
    sharp = masses.clamp(max=0).sum(dim=1) < -3e-4
    if sharp.any():
        atoms = nodes.repeat(len(masses), 1)
        atoms[sharp], masses[sharp] = positive_rule(nodes, masses[sharp])
        nodes = atoms
    return solver.centre + solver.radius * nodes, masses


def _diagnostic_gaps(coarse: Solution, fine: Solution) -> Array:
    """How far two runs differ in E log p, and in the walls' push as a share of the forces."""
    later = fine.request.times > 0
    norm, mine = fine.mean_field.cells.norm, {k: v[later] for k, v in fine.fields.items()}
    log_density, *walls = (
        norm(mine[name] - coarse.fields[name][later])
        for name in ("log_density", "wall_lo", "wall_hi")
    )
    forces = sum(np.abs(mine[name]) for name in ("drift", "wall_lo", "wall_hi"))
    spread = np.sqrt(mine["variance"]) / fine.request.times[later, None]
    gaps = np.zeros(len(later))
    gaps[later] = np.maximum(log_density, np.maximum(*walls) / (norm(forces + spread) + 1e-300))
    return gaps
