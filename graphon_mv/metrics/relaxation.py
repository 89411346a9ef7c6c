"""The semidefinite relaxation of the cut norm, which both suggests sets and bounds them.

Border the matrix of masses with its negated row and column sums and its total, giving B. Then

    4·‖A‖□ = max xᵀBy  over signs x and y,

and the relaxation lets each sign be a unit vector. The search runs in float32. Neither bound
depends on its precision or on its convergence.
"""

import numpy as np
import torch
from torch import Tensor

# These trade time against the width of the bracket. None affects its validity.
#: The dimension of the unit vectors, as in Burer and Monteiro's low-rank method.
_RANK = 16
#: The over-relaxation of the alternating maximisation.
_MOMENTUM = 0.6
#: Random hyperplanes for rounding, and the rising gains by which each is hardened into signs.
#: The gains act on the columns and the rows in turn, so their number is even.
_ROUNDINGS = 32
_GAINS = np.geomspace(1, 3, 24).tolist()


class Relaxation:
    """An approximate solution, for a float64 matrix with entries of at most 1.

    Pairs hold what belongs to the rows, then to the columns. A symmetric matrix shares them.
    """

    def __init__(self, masses: Tensor, *, is_symmetric: bool) -> None:
        sums = masses.sum(dim=0)
        self.bordered = torch.nn.functional.pad(masses, (0, 1, 0, 1), value=float(sums.sum()))
        self.bordered[-1, :-1] = -sums
        self.bordered[:-1, -1] = -(sums if is_symmetric else masses.sum(dim=1))
        single, self._is_symmetric = self.bordered.float(), is_symmetric
        self._sides = single, single if is_symmetric else single.T
        self._generator = torch.Generator().manual_seed(0)
        self.vectors, self.multipliers = self._solve()

    def upper_bound(self) -> float:
        """‖C^-½ B D^-½‖·√(tr C·tr D) / 4: at least the cut norm, for any positive diagonals."""
        left, right = (multipliers.double() for multipliers in self.multipliers)
        scaled = (self.bordered * left.rsqrt()).mul_(right.rsqrt().T)
        if self._is_symmetric:
            norm = torch.linalg.eigvalsh(scaled).abs().max()
        else:
            norm = torch.linalg.eigvalsh(scaled @ scaled.T).max().sqrt()
        rounding = 8 * max(scaled.shape) * torch.finfo(torch.float64).eps
        return float(norm * (left.sum() * right.sum()).sqrt()) / 4 * (1 + rounding)

    def rounded_set(self) -> Tensor:
        """The indicator of the best set S found by projecting the vectors on random lines."""
        soft = self.vectors @ self._normal(_RANK, _ROUNDINGS)
        # Hardening the signs gradually finds better sets than rounding them at once.
        for step, gain in enumerate(_GAINS, 1):
            pulled = self._sides[step % 2] @ soft
            soft = pulled.mul_(gain / self.multipliers[step % 2]).clamp_(-1, 1)
        # The first candidate is the whole square, so the result is never below |∫∫A|.
        soft[:-1, 0], soft[-1, 0] = 1, -1
        signs = torch.ones_like(soft).copysign(soft)
        best = signs[:, (self._sides[1] @ signs).abs().sum(dim=0).argmax()]
        return best[:-1] != best[-1]

    def _solve(self) -> tuple[Tensor, list[Tensor]]:
        """Alternate V ← BᵀU and U ← BV with normalised rows. The rows' lengths are the dual."""
        size = max(self.bordered.shape)
        floors = [_row_lengths(side) / 16 + 1e-18 for side in self._sides]
        other = vectors = self._normal(len(self.bordered), _RANK)
        lengths = floors.copy()
        for step in range(24 if size < 256 else 32):
            side = 1 - step % 2
            pulled = self._sides[side] @ vectors
            lengths[side] = _row_lengths(pulled).maximum(floors[side])
            pulled /= lengths[side]
            if step >= 2:
                pulled.lerp_(other, -_MOMENTUM)
                pulled /= _row_lengths(pulled).add_(1e-18)
            other, vectors = vectors, pulled
        return vectors, 2 * [(lengths[0] + lengths[1]) / 2] if self._is_symmetric else lengths

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)


def _row_lengths(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
