"""The semidefinite relaxation of the cut norm, which both suggests sets and bounds them.

Border the matrix of masses with its negated row sums and its total, giving B. Then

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
_ROUNDINGS = 32
_GAINS = np.geomspace(1, 3, 24).tolist()


class Relaxation:
    """An approximate solution, for a symmetric float64 matrix with entries of at most 1."""

    def __init__(self, masses: Tensor) -> None:
        sums = masses.sum(dim=0)
        self.bordered = torch.nn.functional.pad(masses, (0, 1, 0, 1), value=float(sums.sum()))
        self.bordered[-1, :-1] = self.bordered[:-1, -1] = -sums
        self._float32 = self.bordered.float()
        self._generator = torch.Generator().manual_seed(0)
        self.vectors, self.multipliers = self._solve()

    def upper_bound(self) -> float:
        """ρ(D^-½ B D^-½)·tr D / 4, which is at least the cut norm for any positive diagonal D."""
        multipliers = self.multipliers.double()
        scale = multipliers.rsqrt()
        spectrum = torch.linalg.eigvalsh((self.bordered * scale).mul_(scale.T))
        rounding = 8 * len(scale) * torch.finfo(torch.float64).eps
        return float(spectrum.abs().max() * multipliers.sum()) / 4 * (1 + rounding)

    def rounded_set(self) -> Tensor:
        """The indicator of the best set S found by projecting the vectors on random lines."""
        soft = self.vectors @ self._normal(_RANK, _ROUNDINGS)
        pull = self._float32 / self.multipliers
        # Hardening the signs gradually finds better sets than rounding them at once.
        for gain in _GAINS:
            soft = (pull @ soft).mul_(gain).clamp_(-1, 1)
        # The first candidate is the whole square, so the result is never below |∫∫A|.
        soft[:-1, 0], soft[-1, 0] = 1, -1
        signs = torch.ones_like(soft).copysign(soft)
        best = signs[:, (self._float32 @ signs).abs().sum(dim=0).argmax()]
        return best[:-1] != best[-1]

    def _solve(self) -> tuple[Tensor, Tensor]:
        """Alternate U ← BV and V ← BU with normalised rows. The rows' lengths are the dual."""
        size = len(self._float32)
        floor = torch.linalg.vector_norm(self._float32, dim=1, keepdim=True) / 16 + 1e-18
        other = vectors = self._normal(size, _RANK)
        lengths = floor
        for step in range(24 if size < 256 else 32):
            pulled = self._float32 @ vectors
            earlier, lengths = lengths, _row_lengths(pulled).maximum(floor)
            pulled /= lengths
            if step >= 2:
                pulled.lerp_(other, -_MOMENTUM)
                pulled /= _row_lengths(pulled).add_(1e-18)
            other, vectors = vectors, pulled
        return vectors, (earlier + lengths) / 2

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)


def _row_lengths(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
