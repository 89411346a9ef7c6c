"""The drift and σ² of a step as piecewise polynomials of the entry, for the compiled loop.

A few nodes in each cell stand for all its particles, so any torch function runs at the loop's
speed. Every fit is checked: at one more point of each piece, and on the grid of each scan.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from numpy.polynomial import chebyshev

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.pieces import singular_points
from graphon_mv.native.tables import MOST_PIECES
from graphon_mv.stepping import devices
from graphon_mv.stepping.particle_step import Tables

#: The misfit allowed to a piece over the function's size there, as a share of the tolerance.
#: An error of that share in the drift acts like as large an error in the time.
_SHARE = 1 / 100
#: Low polynomials are common, and quick. With the higher degree, a logarithm on a piece that ends
#: three times as far from its pole as it starts is within 10⁻⁵, so the entropy takes few pieces.
_FEW_TERMS, _MANY_TERMS = 4, 8
#: Where a piece is checked: near its middle, where the error peaks, but off any symmetry.
_CHECK = 0.47
#: A function may jump between two pieces, so each reads it this far on its own side.
_SIDE = 1e-11


class Interpolation:
    """The pieces that all runs of one call share. They are split until every function fits.

    Attributes
    ----------
    fits : bool
        False on a device without loops, and once more pieces are needed than the loop can hold,
        as for a kink that moves.
    is_smooth : bool
        False once a jump or a kink has been found.
    """

    def __init__(self, field: MeanField, slopes: Array, tolerance: float) -> None:
        self._field, self._slopes, self._allowed = field, slopes[1:], _SHARE * tolerance
        self.fits, self.is_smooth = devices.has_loops(field.device), True
        self._use(np.array([0, 0.5, 1]), _FEW_TERMS)

    def tables(self, frozen: Frozen, scans: Mapping[str, Array]) -> Tables | None:
        """All of a step's coefficients but DF for the identity, or None if they do not fit.

        ``scans`` may hold the user's functions on an even grid, in the first replica's cells.
        """
        field, series = self._field, dict[str, Array]()
        while self.fits and not series:
            self._fails[:] = False
            series = dict(self._lasting)
            if field.entrywise and "slopes" not in series:
                x = field.to_box(self._nodes)
                slopes = torch.stack([feature.slope(x) for feature in field.entrywise])
                series["slopes"] = self._lasting["slopes"] = self._fit(slopes, self._slopes)
            for function in field.problem.coefficients:
                if (name := function.name) not in series:
                    values = frozen.added(name, self._nodes)[: 1 if function.is_local else None]
                    series[name] = self._fit(values, scans.get(name))
                    if function.is_local:
                        self._lasting[name] = series[name]
            if self._fails.any():
                series = {}
                self._refine(frozen)
        return self._scaled(series, frozen) if self.fits else None

    def _scaled(self, series: Mapping[str, Array], frozen: Frozen) -> Tables:
        width, count = self._field.problem.width, len(self._edges) - 1
        pull = series.get("drift", np.zeros((1, 1, count)))
        if (slopes := series.get("slopes")) is not None:
            forces = frozen.partials[1:].flatten(1).numpy().T
            forces = forces[: 1 if self._field.is_separable else None]
            terms = np.dot(forces, slopes.reshape(len(slopes), -1))
            pull = pull - terms.reshape(len(forces), -1, count)
        pull, variance = (pull * (frozen.dt / width)).astype(np.float32, "C"), series.get("sigma")
        if variance is not None:
            variance = (variance * (frozen.dt / width**2)).astype(np.float32, "C")
        return Tables(self._pieces, pull, variance)

    def _fit(self, values: torch.Tensor, scan: Array | None) -> Array:
        """Series of shape (rows, terms, pieces) through ``values`` at the nodes."""
        count = len(self._edges) - 1
        seen = np.ascontiguousarray(values.numpy().T).reshape(self._terms + 1, -1)
        both = (_to_series(self._terms) @ seen).reshape(-1, count, len(values))
        series, misfit = both[:-1], np.abs(both[-1])
        if scan is not None:
            grid = np.linspace(0, 1, scan.shape[1])
            is_clear = np.abs(grid[:, None] - self._edges[1:-1]).min(axis=1) > _SIDE
            grid, scan = grid[is_clear], scan[:, is_clear]
            owner = np.searchsorted(self._edges[1:-1], grid, "right")
            for k in np.unique(owner):
                t = (grid[owner == k] - self._origins[k]) / self._spans[k]
                fitted = np.vander(t, self._terms) @ series[:, k, : len(scan)]
                worst = np.abs(fitted - scan[:, owner == k].T).max(axis=0)
                np.maximum(misfit[k, : len(scan)], worst, out=misfit[k, : len(scan)])
        size = np.abs(seen).max(axis=0).reshape(misfit.shape)
        # Where a function all but vanishes, its rounding is no misfit.
        self._fails |= ~(misfit <= self._allowed * (size + 1e-6 * size.max())).all(axis=1)
        return series.transpose(2, 0, 1)

    def _refine(self, frozen: Frozen) -> None:
        """Raise the degree, or else split each piece that fails, at a jump or a kink if any."""
        cuts, field = [], self._field

        def profile(x: Array) -> Array:
            entries = field.to_box(torch.from_numpy(x))
            slopes = (f.slope(entries).numpy() * k**0.5 for k, f in enumerate(field.entrywise, 1))
            added = (frozen.profile(each.name, x) for each in field.problem.coefficients)
            return sum(slopes, sum(added, 0 * x))

        if self._terms == _MANY_TERMS:
            left, right = self._edges[:-1] + _SIDE, self._edges[1:] - _SIDE
            found = singular_points(profile, left[self._fails], right[self._fails])
            is_smooth = found == ((left + right) / 2)[self._fails]
            self.is_smooth &= bool(is_smooth.all())
            # A pole beyond a wall is the usual trouble, so the pieces shrink towards the walls.
            shares = np.r_[1 / 3, [0.5] * (len(self._spans) - 2), 1 / 3]
            usual = (self._origins + shares * self._spans)[self._fails]
            cuts = np.where(is_smooth, usual, found).tolist()
        self.fits = len(self._spans) + len(cuts) <= MOST_PIECES
        if self.fits:
            self._use(np.sort(np.append(self._edges, cuts)), _MANY_TERMS)

    def _use(self, edges: Array, terms: int) -> None:
        """Each piece's t runs from its end nearer a wall, so that the walls get exact values."""
        self._edges, self._terms = edges, terms
        left, right = self._edges[:-1], self._edges[1:]
        self._origins = np.where(left < 0.5, left, right)
        self._spans = np.where(left < 0.5, right, left) - self._origins
        self._pieces = np.full((3, MOST_PIECES), np.inf, dtype=np.float32)
        self._pieces[:, : len(left)] = left, self._origins, 1 / self._spans
        nodes = self._origins + _places(terms)[:, None] * self._spans
        inner = edges[1:-1]
        nodes = nodes.clip(np.r_[0, inner + _SIDE], np.r_[inner - _SIDE, 1])
        self._nodes = torch.from_numpy(nodes.ravel())
        self._fails = np.zeros(len(left), dtype=bool)
        #: The series of the functions that never change.
        self._lasting: dict[str, Array] = {}


def _places(terms: int) -> Array:
    """Chebyshev's points of [0, 1], with both ends, and then the point of the check."""
    return np.append((chebyshev.chebpts2(terms) + 1) / 2, _CHECK)


@cache
def _to_series(terms: int) -> Array:
    """From values at `_places` to the series, highest power first, and its misfit at the check."""
    powers = np.vander(_places(terms), terms)
    matrix = np.linalg.inv(np.column_stack([powers, np.eye(terms + 1)[-1]]))
    matrix[-2] = np.eye(terms + 1)[0]  # The value at the origin, without rounding.
    return matrix
