"""What is read from the Galerkin solution at a saved time."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.record import MeanOf, atom_fields
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.nodal import nodes_on_box

#: The nodes of a stored law are closer than this share of the box: 64 Gauss nodes leave 0.024.
_CLOSE = 0.03
#: The most negative mass that a stored law may have.
_NEGATIVE = 3e-4


def density_fields(solver: Galerkin, bins: int) -> tuple[MeanOf, dict[str, Tensor]]:
    """The arguments of `Record.add` for a density."""
    basis, radius, fields = solver.basis, solver.radius, solver.readings()
    if solver.reads_walls:
        at_nodes, weights = basis.quadrature
        p = (solver.density @ at_nodes).clamp_(min=1e-300)
        fields["drift"], fields["log_density"] = (
            solver.drift,
            p.log().mul_(p) @ weights - math.log(radius),
        )
        fields["wall_lo"], fields["wall_hi"] = (radius * solver.pushes.clamp(min=0)).T
    if bins:
        inner, on_walls = solver.parts
        masses = inner @ basis.bin_masses(bins, bool(on_walls.any()))
        masses.index_add_(1, torch.tensor([0, bins - 1]), on_walls).clamp_(min=0)
        fields["density"] = masses * (bins / (2 * radius) / masses.sum(dim=1, keepdim=True))
    return solver.mean_of, fields


def fields_of_atoms(
    classes: CellClasses, t: float, values: Tensor, weights: Tensor, bins: int
) -> tuple[MeanOf, dict[str, Tensor]]:
    """The same for the atoms that a run starts from."""
    problem = classes.problem
    mean_of, fields = atom_fields(classes, t, values, weights)
    fields["log_density"] = torch.full_like(fields["variance"], math.inf)
    for side, wall in zip(("lo", "hi"), problem.box, strict=True):
        fields[f"local_time_{side}"] = zeros = torch.zeros_like(fields["variance"])
        # Atoms that only stand for a law do not tell its density at a wall.
        elsewhere = zeros if classes.field.start.is_atomic else zeros + math.nan
        on_wall = ((values == wall) & (weights > 0)).any(dim=1)
        fields[f"wall_{side}"] = elsewhere.masked_fill(on_wall, math.inf)
    if bins:
        shares = (values - problem.box[0]) / problem.width
        masses = _bin_masses(shares, weights, bins, 0 if classes.field.start.is_atomic else _CLOSE)
        fields["density"] = masses * (bins / problem.width)
    return mean_of, fields


def _bin_masses(shares: Tensor, weights: Tensor, bins: int, close: float) -> Tensor:
    """The mass in equal bins. Atoms this ``close`` stand for a density, and fill the gap."""
    places, order = shares.sort(dim=1)
    totals = weights.gather(1, order).cumsum(dim=1)
    gaps = torch.nn.functional.pad(places.diff(dim=1), (1, 1))
    reach = torch.where(gaps < close, gaps / 2, 0)
    knots = torch.stack([places - reach[:, :-1], places + reach[:, 1:]], dim=2).flatten(1)
    below = torch.stack([totals - weights.gather(1, order), totals], dim=2).flatten(1)
    # An atom on an edge belongs to the bin on its right, but for one on the upper wall.
    edges = np.append(np.arange(bins) / bins - 1e-14, 2)
    rows = zip(knots.numpy(), below.numpy(), strict=True)
    return torch.from_numpy(np.diff([np.interp(edges, *row) for row in rows])).clamp_(min=0)


def law_of(solver: Galerkin, fewest: int) -> tuple[Tensor, Tensor]:
    """At least ``fewest`` Gauss nodes, whose weights give back every coefficient of the density."""
    nodes, to_masses = solver.basis.to_masses(fewest)
    inner, on_walls = solver.parts
    masses = inner @ to_masses
    if on_walls.any():
        nodes = torch.cat([nodes.new_tensor([-1]), nodes, nodes.new_tensor([1])])
        masses = torch.column_stack([on_walls[:, 0], masses, on_walls[:, 1]])
    # A density too sharp for the modes has true moments, but is far from positive.
    may_be_sharp = masses.amin() < -_NEGATIVE / len(nodes)
    if may_be_sharp and (sharp := masses.norm(p=1, dim=1) > 1 + 2 * _NEGATIVE).any():
        atoms = nodes.repeat(len(masses), 1)
        atoms[sharp], masses[sharp] = _positive_rule(nodes, masses[sharp])
        nodes = atoms
    return nodes_on_box(solver.classes, nodes), masses


def _positive_rule(z: Tensor, masses: Tensor, most: int = 16) -> tuple[Tensor, Tensor]:
    """Sorted atoms in [-1, 1] that share as many moments as they can with signed ``masses``.

    They are the longest Gauss rule of each row that stays inside, by Stieltjes' recurrence,
    padded with weight 0 to the shape of ``masses``.
    """
    points = torch.cat([z, z.new_tensor([-1, 1])])
    masses = torch.nn.functional.pad(masses, (0, 2))
    jacobi, valid = z.new_zeros(len(masses), most, most), torch.ones(len(masses), dtype=torch.bool)
    previous, current, link = masses * 0, masses * 0 + 1, z.new_zeros(len(masses))
    for k in range(most):
        centre = (masses * current**2) @ points
        # Either bound puts an atom on a wall (Radau's rule), which ends the recurrence.
        low, high = (points[-2:] - link[:, None] * previous[:, -2:] / current[:, -2:]).T
        valid &= low <= high
        jacobi[:, k, k - 1] = torch.where(valid, link, 0)
        jacobi[:, k, k] = torch.where(valid, centre.clamp(low, high), 1)
        valid &= (low < centre) & (centre < high)
        following = (points - centre[:, None]) * current - link[:, None] * previous
        link = (masses * following**2).sum(dim=1).sqrt()
        previous, current = current, following / link[:, None]
    nodes, vectors = torch.linalg.eigh(jacobi)
    padding = 0, len(z) - most
    return (
        torch.nn.functional.pad(nodes.clamp(-1, 1), padding, value=1),
        torch.nn.functional.pad(vectors[:, 0] ** 2, padding),
    )
