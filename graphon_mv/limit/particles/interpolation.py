"""The drift and σ² of a step as piecewise polynomials of the entry, for the compiled loop.

A few nodes in each cell stand for all its particles, so any torch function runs at the loop's
speed. Every fit is checked: at one more point of each piece, and on the grid of each scan.
"""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np
import torch
from numpy.polynomial import chebyshev

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.pieces import singular_points
from graphon_mv.native.tables import MOST_PIECES, Table
from graphon_mv.stepping import devices

#: The misfit allowed to a piece over the function's size there, as a share of the tolerance.
#: An error of that share in the drift acts like as large an error in the time.
_SHARE = 1 / 100
#: The numbers of terms that are tried before a piece is split. Low polynomials are common, and
#: quick. With the last, a logarithm on a piece that ends three times as far from its pole as it
#: starts is within 10⁻⁵, so the entropy takes few pieces.
_TERMS = 3, 4, 8
#: Where a piece is checked: far from the nodes of each degree, and off any symmetry.
_CHECK = 0.37
#: A function may jump between two pieces, so each reads it this far on its own side.
_SIDE = 1e-11


class Interpolation:
    """The fits that all runs of one call share: of the drift, and of σ² if that reads the entry.

    ``slopes`` holds every φₖ′ on an even grid of the box.

    Attributes
    ----------
    fits : bool
        False on a device without loops, and once more pieces are needed than the loop can hold,
        as for a kink that moves.
    """

    def __init__(self, field: MeanField, slopes: Array, tolerance: float) -> None:
        self.fits, allowed = devices.has_loops(field.device), _SHARE * tolerance
        self._parts = [_Interpolant(field, field.drift.function, slopes[1:], allowed)]
        if (sigma := field.problem.diffusion.function) is not None:
            self._parts.append(_Interpolant(field, sigma, slopes[:0], allowed))

    @property
    def is_smooth(self) -> bool:
        """False once a jump or a kink has been found."""
        return all(part.is_smooth for part in self._parts)

    def tables(self, frozen: Frozen, scans: Mapping[str, Array]) -> list[Table]:
        """b·dt without DF for the identity, and perhaps σ²·dt. It is empty if they do not fit.

        ``scans`` may hold the user's functions on an even grid, in the first replica's cells.
        """
        tables = []
        for power, part in enumerate(self._parts, start=1):
            while (series := part.series(frozen, scans)) is None:
                if not part.refine(frozen):
                    self.fits = False
                    return []
            scale = frozen.dt / frozen.field.problem.width**power
            tables.append(Table(part.pieces, (series * scale).astype(np.float32, "C")))
        return tables


class _Interpolant:
    """A user's ``function`` if any, less Σₖ DₖF·φₖ′ if ``slopes`` has rows, on its own pieces."""

    #: The series that never change: of the function, if it reads only the entry, and of φₖ′.
    _lasting: Array | None
    _of_slopes: Array | None

    def __init__(
        self, field: MeanField, function: Coefficient | None, slopes: Array, allowed: float
    ) -> None:
        self._field, self._function, self._slopes, self._allowed = field, function, slopes, allowed
        self._features, self.is_smooth = field.entrywise[: len(slopes)], True
        self._use(np.array([0.0, 1.0]), _TERMS[0])

    def series(self, frozen: Frozen, scans: Mapping[str, Array]) -> Array | None:
        """Of shape (rows or 1, terms, pieces), or None if some piece fails."""
        field, series = self._field, self._lasting
        if series is None:
            assert self._function is not None
            name = self._function.name
            series = self._fit(frozen.added_at(name, self._nodes), scans.get(name))
            self._lasting = series if self._function.is_local else None
        if self._features:
            if self._of_slopes is None:
                slopes = torch.stack([feature.slope(self._nodes) for feature in self._features])
                self._of_slopes = self._fit(slopes, self._slopes).reshape(len(slopes), -1)
            forces = frozen.partials.numpy()[1:].reshape(len(self._features), -1).T
            terms = np.dot(forces[:1] if field.is_separable else forces, self._of_slopes)
            series = series - terms.reshape(len(terms), self._terms, -1)
        return None if self._needs_far_origin or np.count_nonzero(self._fails) else series

    def _fit(self, values: torch.Tensor, scan: Array | None) -> Array:
        """Series of shape (rows, terms, pieces) through ``values`` at the nodes."""
        count = len(self._spans)
        seen = values.numpy().T.reshape(self._terms + 1, -1)
        both = (_to_series(self._terms) @ seen).reshape(self._terms + 1, count, -1)
        series, misfit = both[:-1], np.abs(both[-1])
        if scan is not None:
            grid = np.linspace(0, 1, scan.shape[1])
            for k, (left, right) in enumerate(self._ends.T):
                inside = slice(grid.searchsorted(left), grid.searchsorted(right, "right"))
                powers = np.vander((grid[inside] - self._origins[k]) / self._spans[k], self._terms)
                gaps = np.abs(powers @ series[:, k, : len(scan)] - scan[:, inside].T)
                own = misfit[k, : len(scan)]
                np.maximum(own, gaps.max(axis=0, initial=0), out=own)
        sizes = np.abs(seen)
        size = sizes.max(axis=0).reshape(count, -1)
        # Where a function all but vanishes, its rounding is no misfit.
        floor = 1e-6 * size.max()
        if not misfit.max() <= self._allowed * floor:
            self._fails |= ~(misfit <= self._allowed * (size + floor)).all(axis=1)
        # A zero on a wall can hold particles there, and only a piece's origin keeps it exact.
        self._needs_far_origin |= count == 1 and sizes[-2].min() <= 1e-4 * floor
        return series.transpose(2, 0, 1)

    def refine(self, frozen: Frozen) -> bool:
        """Raise the degree, or else split each piece that fails, at a jump or a kink if any.

        It gives False if there would be too many pieces.
        """
        if self._needs_far_origin:
            self._use(np.array([0, 0.5, 1]), self._terms)
        elif self._terms < _TERMS[-1]:
            self._use(self._edges, _TERMS[_TERMS.index(self._terms) + 1])
        else:
            left, right = self._ends[:, self._fails]
            found = singular_points(partial(self._profile, frozen), left, right)
            is_smooth = found == (left + right) / 2
            self.is_smooth &= bool(is_smooth.all())
            shares = np.full(len(self._spans), 0.5)
            if len(shares) > 1:  # A pole beyond a wall is the usual trouble.
                shares[[0, -1]] = 1 / 3
            cuts = np.where(is_smooth, (self._origins + shares * self._spans)[self._fails], found)
            if len(shares) + len(cuts) > MOST_PIECES:
                return False
            self._use(np.sort(np.append(self._edges, cuts)), self._terms)
        return True

    def _profile(self, frozen: Frozen, x: Array) -> Array:
        """One function of the entry with the jumps and kinks of all the terms."""
        total = frozen.profile(self._function.name, x) if self._function else 0 * x
        for k, feature in enumerate(self._features, start=1):
            total += frozen.slope(feature, x) * k**0.5
        return total

    def _use(self, edges: Array, terms: int) -> None:
        """Each piece's t runs from its end nearer a wall, so that the walls get exact values."""
        self._edges, self._terms = edges, terms
        left, right = edges[:-1], edges[1:]
        is_low = left + right <= 1
        self._origins = np.where(is_low, left, right)
        self._spans = np.where(is_low, right, left) - self._origins
        self.pieces = np.full((1, 3, MOST_PIECES), np.inf, dtype=np.float32)
        self.pieces[0, :, : len(left)] = left, self._origins, 1 / self._spans
        self._ends = np.array([left + _SIDE * (left > 0), right - _SIDE * (right < 1)])
        nodes = (self._origins + _places(terms)[:, None] * self._spans).clip(*self._ends)
        self._nodes = self._field.to_box(torch.tensor(nodes.ravel(), device=self._field.device))
        self._fails, self._needs_far_origin = np.zeros(len(left), dtype=bool), False
        self._lasting = None if self._function else np.zeros((1, terms, len(left)))
        self._of_slopes = None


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
