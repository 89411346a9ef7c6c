"""The limit without sampling."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.laws import Bernoulli, Dirac
from graphon_mv.limit.deterministic.cell_classes import Lumps
from graphon_mv.limit.deterministic.error_control import refine, relative_tolerance
from graphon_mv.limit.deterministic.record import Snapshots, atom_fields
from graphon_mv.limit.fokker_planck.boundary_layers import (
    TooLittleNoise,
    modes_to_leave_walls,
    refuse_thin_layers,
    scales,
)
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.legendre import gauss_rule, positive_rule
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.datasets import density_bins
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.clock import as_times


def solve_fokker_planck(
    problem: Problem,
    times: Any,
    *,
    resolution: int | None = None,
    tolerance: float | None = None,
    density: bool | int = False,
) -> xr.Dataset:
    """Solve ∂p/∂t = -∂(b·p)/∂z + (σ²/2)·∂²p/∂z², with no flux through the walls, in each cell.

    p(t, z) is the density of X(t) given (x, y), and b is the drift, -DR(Γ(t))(x, y). The modes
    and the steps are chosen from ``tolerance``, and the run is repeated until two agree.

    Parameters
    ----------
    problem : Problem
    times : float or increasing sequence
        When to save. The run starts at 0.
    resolution : int, optional
        Cells a side. By default the start's own blocks, or 32 for a function.
    tolerance : float, optional
        For the error of Γ: its RMS over cells at the worst time. By default 10⁻⁶·(hi - lo).
    density : bool or int
        Also give p, averaged over that many equal bins of the box (64 for True).

    Returns
    -------
    xarray.Dataset
        ``gamma``, ``variance``, ``local_time_lo`` and ``local_time_hi`` over (time, x, y),
        ``objective``, the last law, and what `free_energy` and `velocity` need.
        ``attrs["estimated_error"]`` is in the units of ``tolerance``.

    Raises
    ------
    ValueError
        If σ is too small beside the drift, or an unstable state lets rounding decide.
    """
    problem, saved, bins = require_problem(problem), as_times(times), density_bins(density)
    share = relative_tolerance(problem, tolerance)
    if problem.sigma == 0:
        raise TooLittleNoise("it is 0, so there is no density")
    lumps = Lumps(MeanField(problem, problem.cells(resolution)), share / 10)
    speed, diffusion = scales(lumps, *lumps.atoms(16, 1e-3))
    if diffusion:  # A σ that rises from 0 is judged on the way.
        refuse_thin_layers(lumps, speed, diffusion, 0, saved[-1])
    fewest = modes_to_leave_walls(lumps, saved, share)
    diagnostic_error = np.zeros(len(saved))

    def gap(coarse: Snapshots, fine: Snapshots) -> float:
        diagnostic_error[:] = _diagnostic_gaps(coarse, fine)
        masses = fine.gaps(coarse, "density").max() * problem.width / bins if bins else 0
        return max(fine.gaps(coarse, "gamma").max() / problem.width, masses)

    # Fitted so that the first two runs usually agree.
    accuracy = min(40 * share**1.15, 1e-3)
    run, error = refine(lumps, partial(_run, lumps, saved, bins, fewest), gap, share, accuracy)
    attrs = provenance(
        "solve_fokker_planck",
        problem,
        resolution=lumps.cells.size,
        tolerance=share * problem.width,
        estimated_error=error * problem.width,
    )
    result = run.dataset(attrs)
    result["density_error"] = "time", diagnostic_error
    return result


def _run(
    lumps: Lumps, times: Array, bins: int, fewest: float, accuracy: float, level: int
) -> Snapshots:
    run = Snapshots(lumps, times, bins)
    first_time = times[times > 0].min(initial=math.inf)
    solver = Galerkin(lumps, accuracy, level, first_time, fewest=fewest, sharp=bins > 0)
    for t in solver.visit(times, "Fokker-Planck"):
        run.add(*(_density_fields(solver, bins) if t else _start_fields(solver, bins)))
    for name in "local_time_lo", "local_time_hi":
        run.fields[name] = run.fields[name].clamp_(min=0).cummax(dim=0).values
    run.law = _last_law(solver)
    run.effort = {"steps": solver.steps, "modes": solver.most_modes}
    return run


def _density_fields(solver: Galerkin, bins: int) -> tuple[Tensor, dict[str, Tensor]]:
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
    return solver.moments, fields


def _start_fields(solver: Galerkin, bins: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The fields at t = 0, from the start's own atoms."""
    problem, values, weights = solver.lumps.problem, solver.values, solver.weights
    moments, fields = atom_fields(solver.lumps, values, weights)
    fields["log_density"] = torch.full_like(moments[0], math.inf)
    for side, wall in zip(("lo", "hi"), problem.box, strict=True):
        fields[f"local_time_{side}"] = zeros = torch.zeros_like(moments[0])
        # Atoms that only stand for a law do not tell its density at a wall.
        elsewhere = zeros if isinstance(problem.initial, Dirac | Bernoulli) else zeros + math.nan
        on_wall = ((values == wall) & (weights > 0)).any(dim=1)
        fields[f"wall_{side}"] = elsewhere.masked_fill(on_wall, math.inf)
    if bins:
        index = ((values - problem.box[0]) * (bins / problem.width)).long().clamp_(0, bins - 1)
        masses = values.new_zeros(len(values), bins).scatter_add_(1, index, weights)
        fields["density"] = masses * (bins / problem.width)
    return moments, fields


def _last_law(solver: Galerkin) -> tuple[Tensor, Tensor]:
    """Gauss nodes, whose weights give back every coefficient of the density."""
    if not solver.time:
        values, order = solver.values.sort(dim=1)
        return values, solver.weights.gather(1, order)
    fewest = 128 if solver.lumps.cells.size < 200 else 64
    nodes, weights = gauss_rule(max(2 * solver.basis.modes, fewest))
    masses = solver.density @ (solver.basis.at(nodes) * weights)
    # A density too sharp for the modes has true moments, but is far from positive.
    sharp = masses.clamp(max=0).sum(dim=1) < -3e-4
    if sharp.any():
        atoms = nodes.repeat(len(masses), 1)
        atoms[sharp], masses[sharp] = positive_rule(nodes, masses[sharp])
        nodes = atoms
    return solver.centre + solver.radius * nodes, masses


def _diagnostic_gaps(coarse: Snapshots, fine: Snapshots) -> Array:
    """How far two runs differ in E log p, and in the walls' push as a share of the forces."""
    problem = fine.lumps.problem
    forces = sum(fine.fields[name].abs() for name in ("drift", "wall_lo", "wall_hi"))
    spread = (fine.fields["variance"].sqrt() / torch.from_numpy(fine.times)[:, None]).nan_to_num(0)
    scale = fine.lumps.rms(forces + spread).numpy() + 1e-300 * problem.width
    walls = np.maximum(fine.gaps(coarse, "wall_lo"), fine.gaps(coarse, "wall_hi"))
    return np.where(fine.times > 0, np.maximum(fine.gaps(coarse, "log_density"), walls / scale), 0)
