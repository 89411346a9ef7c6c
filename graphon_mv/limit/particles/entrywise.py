"""The entrywise part of the drift over the whole box: what a step passes over, and its barriers."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.native.compiling import compiled, inlined

#: Equal parts of the box. A well that is narrower than one of them can go unseen.
_PARTS = 8192
#: The largest λ·dt in a well of stiffness λ. The trapezoidal rule hardly damps a far longer step.
#: Two halvings bring this to 4, where a displacement falls to a third in each step.
_STIFFEST = 16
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
        self, partials: Array, way: list[Array], dt: float, noise: float, slip: float
    ) -> tuple[float, Array]:
        """The worst ratio of a particle's error to what is allowed, and the largest |φₖ′| felt.

        ``way`` holds a `Prediction` and X at the step's end, each of shape (cells, particles).
        A particle passes if the drift's variation along its way, times ``dt``, is less than its
        move plus ``noise`` and ``slip``. A well that could stop it varies the drift by more. The
        drift's bend, as at a kink, must also carry it less far than ``noise`` and ``slip``.
        In a steep well it also passes if it moved less than those two, and the drift where it
        landed is on the straight line that the step assumed.
        """
        sizes, (lo, hi) = np.zeros(len(self.slopes)), self._box
        given = np.array(way, dtype=np.float64), partials.copy(), dt, noise, slip, sizes
        return _worst_ratio(*given, self.slopes, self._variations, lo, _PARTS / (hi - lo)), sizes

    def layer_step(self, partials: Array, sigma: float, pushes: Array, tolerance: float) -> float:
        """The longest step that shows how a wall's push depends on the drift's slope λ there.

        Particles on a wall forget their place in the time τ = σ²/b². Every far longer step errs
        in the local time by the same share, measured as 0.7·(λτ/2)², so halving it shows nothing.
        ``pushes`` are the local times that each wall and cell will reach, in shares of the box.
        """
        spacing, steps = (self._box[1] - self._box[0]) / _PARTS, [math.inf]
        for slopes, push in zip((self.slopes, self.slopes[:, ::-1]), pushes, strict=True):
            at_wall = slopes[:, 0] @ partials
            memory = sigma**2 / (at_wall**2 + 1e-200)
            depth = (memory * np.abs(at_wall) / (2 * spacing)).clip(1, _PARTS / 8).astype(int)
            rate = np.abs((slopes[:, depth] * partials).sum(axis=0) - at_wall) / (depth * spacing)
            bias = 0.7 * (rate * memory / 2).clip(max=1) ** 2 * push.clip(max=1)
            matters = bias > tolerance / 3
            steps += (2 * np.minimum(memory[matters], 1 / rate[matters])).tolist()
        return min(steps)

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
def _worst_ratio(
    way: Array,
    partials: Array,
    dt: float,
    noise: float,
    slip: float,
    sizes: Array,
    slopes: Array,
    variations: Array,
    lo: float,
    parts_per_unit: float,
) -> float:
    worst = 0.0
    for cell in range(way.shape[1]):
        for i in range(way.shape[2]):
            start, ahead, change = way[0, cell, i], way[1, cell, i], way[2, cell, i]
            end = way[3, cell, i]
            if not abs(start + ahead + change + end) < math.inf:
                return math.nan
            a = _part((min(start, ahead, end) - lo) * parts_per_unit)
            b = _part((max(start, ahead, end) - lo) * parts_per_unit) + 1
            unseen, move = 0.0, abs(end - start)
            for k in range(len(slopes)):
                # The two ends tell all about a monotone φₖ′. This is what they miss of another.
                turns = variations[k, b] - variations[k, a] - abs(slopes[k, b] - slopes[k, a])
                unseen += abs(partials[k, cell]) * turns
                sizes[k] = max(sizes[k], abs(slopes[k, a]))
            ratio = dt * (abs(change) + unseen) / (move + noise + slip)
            table = slopes, partials[:, cell], lo, parts_per_unit
            if dt * abs(change) > worst * (noise + slip):  # Otherwise it cannot bend enough.
                ends = _gradient(start, *table) + _gradient(ahead, *table)
                bend = 2 * _gradient((start + ahead) / 2, *table) - ends
                ratio = max(ratio, dt * min(abs(bend), abs(change)) / (noise + slip))
            if ratio > worst and change * (ahead - start) > 0:
                rate = change / (ahead - start)
                off_line = _gradient(end, *table) - _gradient(start, *table) - rate * (end - start)
                slipped = max(move / (noise + slip), dt * (abs(off_line) + unseen) / slip)
                ratio = min(ratio, max(slipped, rate * dt / _STIFFEST))
            worst = max(worst, ratio)
    return worst


@inlined
def _part(place: float) -> int:
    return min(max(int(place), 0), _PARTS - 1)


@inlined
def _gradient(x: float, slopes: Array, partials: Array, lo: float, parts_per_unit: float) -> float:
    """Σₖ DₖF·φₖ′(x), by linear interpolation."""
    place, total = (x - lo) * parts_per_unit, 0.0
    i = _part(place)
    for k in range(len(slopes)):
        total += partials[k] * (slopes[k, i] + (place - i) * (slopes[k, i + 1] - slopes[k, i]))
    return total
