"""The drift across the box, as a broken line that the compiled step can read."""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.quantiles.implicit_euler import Coefficients

#: The grid crowds towards the walls down to e⁻²⁵ of the box, for a slope like the entropy's.
_DEPTH = 25
#: Without noise the gaps would close. This much, over the whole run, is a spread of 10⁻¹⁰ boxes.
_LEAST_VARIANCE = 1e-20
#: A barrier of under this many D is crossed by the bulk of a law, and not by its tails.
_LOW_BARRIER = 0.5


class Profile:
    """The coefficients on a grid of some ``fineness``. Jumps become ramps, within ``accuracy``."""

    def __init__(
        self, classes: CellClasses, fineness: int, accuracy: float, horizon: float
    ) -> None:
        self._classes, width = classes, classes.problem.width
        self._least_diffusion = _LEAST_VARIANCE * width**2 / (horizon or 1)
        self.grid = _grid(classes, fineness, accuracy * width / 8)
        self._points = torch.from_numpy(self.grid)
        slopes = [feature.slope(self._points).numpy() for feature in classes.field.entrywise]
        self._slopes = np.reshape(slopes, (len(slopes), len(self.grid)))

    def __call__(self, t: float, gamma: Tensor, partials: Array) -> Coefficients:
        classes = self._classes
        profile = -partials[1:, : 1 if classes.field.is_separable else None].T @ self._slopes
        if not classes.field.drift.is_gradient:
            profile = profile + classes.added_drift(t, self._points, gamma).numpy()
        diffusion = classes.sigma(t, gamma).numpy() ** 2 / 2 + self._least_diffusion
        return Coefficients(diffusion, -partials[0], np.ascontiguousarray(profile), self.grid)


def repulsion(coefficients: Coefficients) -> float:
    """The largest b′, or 0. It refuses a barrier, whose rare crossings quantiles would miss."""
    diffusion, uniform, profile, grid = coefficients
    steepest = float((np.diff(profile) / np.diff(grid)).max())
    if not np.isfinite(steepest):
        raise EngineLimitError("The drift is not finite across the box.")
    if steepest <= 0:
        return 0.0
    potential = -np.cumsum((profile + uniform[:, None]) * np.gradient(grid), axis=1)
    left, right = (np.minimum.accumulate(side, axis=1) for side in (potential, potential[:, ::-1]))
    if (
        (potential - np.maximum(left, right[:, ::-1])).max(axis=1) > _LOW_BARRIER * diffusion
    ).any():
        raise EngineLimitError("The drift has a barrier.")
    return steepest


def _grid(classes: CellClasses, fineness: int, reach: float) -> Array:
    (lo, hi), kinks = classes.problem.box, classes.kinks
    if not classes.field.drift.depends_on_entry:
        return np.array([lo, hi], dtype=float)
    shares = [np.linspace(0, 1, 8 * fineness + 1)]
    if classes.field.entrywise:
        shares.append(expit(np.linspace(-_DEPTH, _DEPTH, 16 * fineness)))
    ends = np.array([lo, *kinks.edges, hi])
    in_pieces = np.linspace(ends[:-1], ends[1:], fineness // 2 + 1).ravel()
    inner = np.append(lo + (hi - lo) * np.concatenate(shares), in_pieces)
    is_clear = (np.abs(inner[:, None] - kinks.jumps) > reach).all(axis=1)
    points = np.union1d(inner[is_clear], [kinks.jumps - reach, kinks.jumps + reach])
    points = points[(np.diff(points, prepend=lo) > 1e-13 * (hi - lo)) & (points < hi)]
    return np.array([lo, *points[points > lo], hi])
