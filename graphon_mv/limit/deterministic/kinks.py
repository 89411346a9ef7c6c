"""Where the entrywise terms' slopes, or a user's coefficients, jump, bend or change fast."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.pieces import pieces_of
from graphon_mv.objectives.features import Entropy, Feature
from graphon_mv.problem import Problem

#: The box is mapped to [1, 2], where rounding is the same everywhere, and read at these points.
_SCAN = np.linspace(1, 2, 4201)
#: A kink is located to better than this share of the box, and read from this far on either side.
SIDE = 1e-11
#: A slope that needs polynomial pieces shorter than this share of the box has a narrow feature.
_NARROW = 1 / 100
#: Corners that are found this close together, in shares of the box, are one.
_SAME_PLACE = 1e-7


class Kinks:
    """The points inside the box at which a coefficient is not smooth in X, in sorted arrays.

    Attributes
    ----------
    jumps
        Where a slope jumps, as that of |x| does.
    rough
        Those, the points where a slope has a corner, and the two ends of each narrow feature.
    edges
        The ends of the pieces on which polynomials follow the slopes.
    smooth : set of Coefficient
        The user's functions that one polynomial of low degree follows across the box.
    noise_jumps : bool
        Whether σ jumps, which makes the density jump too.
    """

    def __init__(self, problem: Problem, features: tuple[Feature, ...]) -> None:
        found: list[tuple[Array, ...]] = [(np.empty(0),) * 3]
        for feature in features:
            if not isinstance(feature, Entropy):  # It is steep only towards the walls.
                slope = partial(_on_box, feature.slope, problem.box)
                found.append(_points(slope, f"The slope of {feature}"))
        self.smooth, self.noise_jumps = set(), False
        for coefficient in problem.coefficients:
            one, other = (
                _points(partial(_on_box, section, problem.box), coefficient.name)
                for section in coefficient.sections()
            )
            found.append(tuple(map(_shared, one, other)))  # The others move with t or Γ.
            if not (len(one[2]) or len(other[2])):
                self.smooth.add(coefficient)
            self.noise_jumps |= coefficient is problem.diffusion.function and len(one[0]) > 0
        self.jumps, self.rough, self.edges = (
            problem.box[0] + problem.width * (np.unique(np.concatenate(points).round(12)) - 1)
            for points in zip(*found, strict=True)
        )


def _on_box(function: Callable[[Tensor], Tensor], box: tuple[float, float], u: Array) -> Array:
    x = torch.from_numpy(box[0] + (box[1] - box[0]) * (u - 1)).clamp_(*box)
    return function(x).detach().numpy()


def _shared(points: Array, others: Array) -> Array:
    return points[(np.abs(points[:, None] - others) < _SAME_PLACE).any(axis=1)]


def _points(slope: Callable[[Array], Array], name: str) -> tuple[Array, Array, Array]:
    """`Kinks`' three arrays for one slope on [1, 2]."""
    size = np.abs(slope(_SCAN)).max()
    # With the offset, a misfit counts as a share of the largest slope.
    pieces = pieces_of(lambda u: slope(u) + 2 * size, 1, 2, _SCAN, name)
    edges = np.array([piece.end for piece in pieces[:-1]])
    edges = edges[np.abs(edges - 1.5) < 0.5 - 100 * SIDE]
    if not len(edges):
        return edges, edges, edges
    near = slope(edges[:, None] + np.array([-8e-6, -1e-6, -SIDE, SIDE, 1e-6, 8e-6]))
    jumps = np.abs(near[:, 3] - near[:, 2]) > 1e-6 * size
    # Over 8 times the distance, a second difference grows 8 times at a corner and else 64 times.
    wide, close = (np.abs(near[:, k] + near[:, -1 - k] - near[:, 2] - near[:, 3]) for k in (0, 1))
    corners = close > wide / 20 + 1e-10 * size
    short = np.diff(edges) < _NARROW
    narrow_ends = np.append(short, False) != np.append(False, short)
    return edges[jumps], edges[jumps | corners | narrow_ends], edges
