"""The part of a D that varies with z which an exponential step takes exactly.

It is -∫w·p′ψ′, for the mean shape w of D, scaled to bound D in each class. That form is symmetric,
so it has an orthonormal eigenbasis. An atom that rests on a wall does not diffuse, and is left out.
"""

import torch
from torch import Tensor

from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.nodal import Nodes

#: How far the shape of D may move from w, as a ratio, before w is renewed.
_MISFIT = 1.5


class Splitting:
    """Coordinates in which that part is diagonal, for a D near ``diffusion`` at the nodes."""

    @torch.no_grad()
    def __init__(self, basis: Basis, nodes: Nodes, diffusion: Tensor) -> None:
        z, weights = basis.rule(0)
        self._nodes, self._count = nodes, len(z)
        self._shape = self._shape_of(diffusion)
        self._roots = basis.slopes_at(z) * (weights * self._shape).sqrt()
        self._known: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def fits(self, diffusion: Tensor) -> bool:
        """Whether it still suits ``diffusion``."""
        ratios = self._shape_of(diffusion) / self._shape
        return bool(ratios.max() < _MISFIT * ratios.min())

    @torch.no_grad()
    def coordinates(self, diffusion: Tensor, rests: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Matrices from a row of a state to them and back, and their rates of decay.

        ``rests`` says where atoms do. Each result has a first axis: the classes, or one for all.
        """
        kinds, of_class = (rests[:, 0] + 2 * rests[:, 1]).unique(return_inverse=True)
        parts = (torch.stack(part) for part in zip(*map(self._for, kinds.tolist()), strict=True))
        to, back, decay = (part[of_class] if len(kinds) > 1 else part for part in parts)
        bounds = (diffusion[:, : self._count] / self._shape).amax(dim=1, keepdim=True)
        return to, back, decay * (bounds[:1] if (bounds == bounds[0]).all() else bounds)

    def _for(self, kind: int) -> tuple[Tensor, Tensor, Tensor]:
        """Those with an atom on the lower wall (1), the upper (2), both or neither."""
        if kind not in self._known:
            walls = [wall for wall in (0, 1) if kind >> wall & 1]
            atoms, to_atoms = self._nodes.atoms[walls, :-2], self._nodes.to_atoms[:-2, walls]
            # The densities with no mass and no atom.
            mass = torch.eye(len(to_atoms), 1, dtype=torch.float64)
            rest = torch.linalg.qr(torch.cat([mass, to_atoms], dim=1), mode="complete").Q.T
            rest = rest[1 + len(walls) :]
            left, singular, _ = torch.linalg.svd(rest @ self._roots, full_matrices=False)
            integrals = torch.eye(2, dtype=torch.float64)
            back = torch.block_diag(torch.cat([left.T @ rest, mass.T, atoms]), integrals)
            decay = torch.nn.functional.pad(singular**2, (0, 3 + len(walls)))
            self._known[kind] = torch.linalg.inv(back), back, decay
        return self._known[kind]

    def _shape_of(self, diffusion: Tensor) -> Tensor:
        """The mean shape of D over the classes, with a floor that lets it divide."""
        inner = diffusion.detach()[:, : self._count].abs()
        return (inner / inner.mean(dim=1, keepdim=True)).nan_to_num(1).mean(dim=0) + 1e-9


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its own matrix, or times the one that all share."""
    return rows @ matrices[0] if len(matrices) == 1 else torch.bmm(rows[:, None], matrices)[:, 0]
