"""The part of a D that varies with z which an exponential step takes exactly.

It is -∫w·p′ψ′, for the mean shape w of D, scaled to bound D in each class. That form is symmetric,
so it has an orthonormal eigenbasis. An atom that rests on a wall does not diffuse, and is left out.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.nodal import Nodes

#: How far the shape of D may move from w, as a ratio, before w is renewed.
_MISFIT = 1.5

Map: TypeAlias = Callable[[Tensor], Tensor]


class Splitting:
    """Coordinates in which that part is diagonal, for a D near ``diffusion`` at the nodes."""

    @torch.no_grad()
    def __init__(self, basis: Basis, nodes: Nodes, diffusion: Tensor) -> None:
        z, weights = nodes.rule
        self._nodes, self._count = nodes, len(z)
        self._shape = self._shape_of(diffusion)
        self._roots = basis.slopes_at(z) * (weights * self._shape).sqrt()
        self._known: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        #: The last `coordinates` before their scaling, and where atoms rested then.
        self._last: tuple[Tensor, Map, Map, Tensor] | None = None

    def fits(self, diffusion: Tensor) -> bool:
        """Whether it still suits ``diffusion``."""
        ratios = self._shape_of(diffusion) / self._shape
        return bool(ratios.max() < _MISFIT * ratios.min())

    @torch.no_grad()
    def coordinates(self, diffusion: Tensor, rests: Tensor) -> tuple[Map, Map, Tensor]:
        """The maps from a state to them and back, and their rates of decay.

        ``rests`` says where atoms do. The rates have a row for each class, or one for all.
        """
        if self._last is None or not torch.equal(rests, self._last[0]):
            kinds, of_class = (rests[:, 0] + 2 * rests[:, 1]).unique(return_inverse=True)
            to, back, decay = zip(*map(self._for, kinds.tolist()), strict=True)
            decays = torch.stack(decay)[of_class if len(kinds) > 1 else [0]]
            self._last = rests, _by_kind(to, of_class), _by_kind(back, of_class), decays
        bounds = (diffusion[:, : self._count] / self._shape).amax(dim=1, keepdim=True)
        bounds = bounds[:1] if (bounds == bounds[0]).all() else bounds
        return self._last[1], self._last[2], self._last[3] * bounds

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


def _by_kind(matrices: tuple[Tensor, ...], kinds: Tensor) -> Map:
    """The map that multiplies each row by the matrix of its kind."""
    if len(matrices) == 1:
        return partial(torch.mm, mat2=matrices[0])
    joined, own = torch.cat(matrices, dim=1), kinds + len(matrices) * torch.arange(len(kinds))
    return lambda rows: (rows @ joined).view(-1, rows.shape[1]).index_select(0, own)
