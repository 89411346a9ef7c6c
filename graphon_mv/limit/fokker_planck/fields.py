"""What is read from the Galerkin solution at a saved time."""

import math

import torch
from torch import Tensor

from graphon_mv.limit.deterministic.record import MeanOf
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.nodal import nodes_on_box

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
        masses.index_add_(1, torch.tensor([0, bins - 1]), on_walls)
        fields["density"] = masses * (bins / (2 * radius))
    return solver.mean_of, fields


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
