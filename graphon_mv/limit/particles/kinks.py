"""Kinks of the entrywise terms inside the box, and the particles that they catch.

Where the drift points at a kink from both sides, with speeds u from below and v from above, X
settles in a time σ²/min(u, v)² into the density ∝ exp(-2u(a - x)/σ²) below the kink a and
exp(-2v(x - a)/σ²) above it. With little noise that time is far too short to step through, and a
longer step would only throw the particles from side to side. So they are drawn from that law.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.objectives.features import Feature

#: A step catches particles if it is this many settling times long. The law is then within e⁻² of
#: settled after one step, and particles that are already caught keep it exactly.
_SETTLING_TIMES = 4
#: Each kink costs about a fifth of a step. Further ones are resolved by short steps.
_MOST_KINKS = 8
#: Within this share of the box's width, float32 cannot tell on which side of a kink X lies.
_BLUR = 1e-6
#: The slopes on the two sides of a kink are read this share of the box's width away from it.
_SIDE = 1e-9


@dataclass(frozen=True)
class Kink:
    """A ``place`` in [0, 1] where some φₖ′ jumps."""

    place: float

    def catch(
        self, pull: Callable[[Tensor], Tensor], level: Tensor, x: Tensor, drifted: Tensor, ahead: Tensor
    ) -> tuple[Tensor, Tensor] | None:  # fmt: skip
        """Which particles end the step in the kink's layer, and where. None if no row has one.

        ``pull`` gives b·dt, and ``level`` is σ·√dt. Euler's step takes ``x`` to ``drifted``
        without its noise, and to ``ahead`` with it.
        """
        place = self.place
        pulls = pull(x.new_tensor([place - _SIDE, place + _SIDE], dtype=torch.float64)).to(x.dtype)
        below, above = pulls[:, :1], -pulls[:, 1:]
        is_thin = torch.minimum(below, above) > level * _SETTLING_TIMES**0.5
        if not is_thin.any():
            return None
        lowest, highest = torch.minimum(drifted, ahead), torch.maximum(drifted, ahead)
        caught = is_thin & (torch.minimum(lowest, x) <= place + _BLUR)
        caught &= torch.maximum(highest, x) >= place - _BLUR
        # Near a wall ``ahead`` no longer shows the noise.
        caught &= (lowest > place / 2) & (highest < (1 + place) / 2)
        # The step's own normal gives the quantile, which keeps the lattice's evenness.
        normal = ((ahead - drifted) / level).nan_to_num_().clamp_(-5, 5)
        rank, share = torch.special.ndtr(normal), above / (below + above)
        offset = torch.where(
            rank < share, (rank / share).log() / below, ((1 - share) / (1 - rank)).log() / above
        )
        return caught, offset * (level**2 / 2) + place


def find_kinks(field: MeanField, slopes: Array) -> list[Kink]:
    """The largest kinks inside the box, given every φₖ′ on an even grid of it."""
    box, width = field.problem.box, field.problem.width
    grid, kinks = np.linspace(*box, slopes.shape[1]), {}
    for feature, slope in zip(field.features, slopes, strict=True):
        # Changes over two parts of the grid hold a whole jump, even one that lies on a node.
        changes = np.abs(slope[2:] - slope[:-2])
        own, around = changes[3:-3], changes[:-6] + changes[6:] + 1e-9 * np.abs(slope).max()
        candidates = np.flatnonzero(own > 4 * around)
        for k in candidates[np.argsort(-own[candidates])][: 3 * _MOST_KINKS]:
            place = _steepest(feature, grid[k + 3], grid[k + 5], field.device)
            sides = torch.tensor(place + np.array([-_SIDE, _SIDE]) * width, device=field.device)
            if float(feature.slope(sides).diff().abs()) > own[k] / 4:  # It is not merely steep.
                share = (place - box[0]) / width
                kinks[round(share, 7)] = Kink(share)
    return list(kinks.values())[:_MOST_KINKS]


def _steepest(feature: Feature, lo: float, hi: float, device: torch.device) -> float:
    """Where in [lo, hi] φ′ changes most, to 10⁻⁹ of that interval."""
    for _ in range(3):
        points = np.linspace(lo, hi, 1001)
        k = int(feature.slope(torch.tensor(points, device=device)).diff().abs().argmax())
        lo, hi = points[k], points[k + 1]
    return float(lo + hi) / 2
