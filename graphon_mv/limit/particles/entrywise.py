"""The entrywise part of the drift over the whole box: what a step passes over, and its barriers."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.native.compiling import compiled

#: Equal parts of the box. A well that is narrower than one of them can go unseen.
_PARTS = 8192
#: Particles cross a barrier of height h·σ² at e^(-2h) times their well's own rate. Below the first
#: height that is a common event, and above the second it does not happen in 10⁵ relaxation times.
_LOW_BARRIER, _HIGH_BARRIER = 2, 12


class SlopeTable:
    """φₖ′ on a fine grid of the box, for each entrywise feature."""

    def __init__(self, field: MeanField) -> None:
        self._box = field.problem.box
        grid = torch.tensor(np.linspace(*self._box, _PARTS + 1), device=field.device)
        self.slopes = torch.stack([f.slope(grid) for f in field.features]).cpu().numpy()
        self._variations = np.abs(np.diff(self.slopes, prepend=self.slopes[:, :1])).cumsum(axis=1)

    def examine(
        self, partials: Array, way: list[Array], dt: float, allowance: float
    ) -> tuple[float, Array]:
        """Compare the drift's variation along each particle's way with the length of its move.

        ``way`` holds X at the start, its prediction, the drift's change between them, and X at
        the end, each of shape (cells, particles). The result is the largest ratio of the variation
        times ``dt`` to the move plus ``allowance``, and the largest |φₖ′| that a particle feels.
        """
        sizes, (lo, hi) = np.zeros(len(self.slopes)), self._box
        entries, forces = np.array(way, dtype=np.float64), partials.copy()
        table = self.slopes, self._variations, lo, _PARTS / (hi - lo)
        return dt * _worst_variation(entries, forces, allowance, sizes, *table), sizes

    def has_rare_crossings(self, partials: Tensor, sigma: float) -> bool:
        """Whether, at ``partials`` of shape (features, cells), some cell has a slow barrier."""
        spacing = (self._box[1] - self._box[0]) / _PARTS
        for forces in np.unique(partials.cpu().numpy().T, axis=0):
            slope = forces @ self.slopes
            potential, rises = np.cumsum(slope) * spacing, slope > 0
            tops = potential[:-1][rises[:-1] & ~rises[1:]]
            if len(tops):
                is_bottom = ~np.append(False, rises[:-1]) & np.append(rises[:-1], True)
                bottoms = potential[is_bottom]
                highest, lowest = tops.max() - bottoms.min(), tops.min() - bottoms.max()
                if highest > _LOW_BARRIER * sigma**2 > 0 and lowest < _HIGH_BARRIER * sigma**2:
                    return True
        return False


@compiled
def _worst_variation(
    way: Array,
    partials: Array,
    allowance: float,
    sizes: Array,
    slopes: Array,
    variations: Array,
    lo: float,
    parts_per_unit: float,
) -> float:
    worst, last = 0.0, slopes.shape[1] - 1
    for cell in range(way.shape[1]):
        for i in range(way.shape[2]):
            start, ahead, end = way[0, cell, i], way[1, cell, i], way[3, cell, i]
            left = (min(start, ahead, end) - lo) * parts_per_unit
            right = (max(start, ahead, end) - lo) * parts_per_unit
            if not right >= left:
                return math.nan
            a, b = min(max(int(left), 0), last), min(max(int(right) + 1, 0), last)
            variation = abs(way[2, cell, i])
            for k in range(len(slopes)):
                # The two ends tell all about a monotone φₖ′. This is what they miss of another.
                unseen = variations[k, b] - variations[k, a] - abs(slopes[k, b] - slopes[k, a])
                variation += abs(partials[k, cell]) * unseen
                sizes[k] = max(sizes[k], abs(slopes[k, a]))
            worst = max(worst, variation / (abs(end - start) + allowance))
    return worst
