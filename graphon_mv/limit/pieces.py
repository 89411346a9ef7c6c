"""Split an interval into pieces on each of which a polynomial follows a function.

The function is read only at points, so its jumps and kinks are found by zooming in on them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import chebyshev

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError

Function: TypeAlias = Callable[[Array], Array]

#: A jump is located to this share of its place, which is 64 units in the last place.
SLIVER = 2.0**-46
#: The misfit allowed to a piece, as a share of the function there. It is above float32's rounding.
_MISFIT = 1e-6
#: A misfit whose integral is below this share of end·max |f| is rounding.
_NEGLIGIBLE = 1e-14
_DEGREE = 8
#: Every piece costs an engine a step, so this many are minutes of work.
_MOST_PIECES = 50_000
# Every second Chebyshev point fixes the polynomial, and the others check it.
_POINTS = chebyshev.chebpts2(2 * _DEGREE + 1)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_POINTS[::2], _DEGREE)).T
_TO_POINTS = chebyshev.chebvander(_POINTS, _DEGREE).T
_ZOOM = np.linspace(0, 1, 17)


class Piece(NamedTuple):
    """The function between two points, as a Chebyshev series. A constant has one term."""

    start: float
    end: float
    series: Array


def pieces_of(
    function: Function,
    start: float,
    end: float,
    points: Array,
    name: str,
    values: Array | None = None,
) -> list[Piece]:
    """Split (start, end) until a polynomial on each piece agrees with f at all ``points`` in it.

    A piece that fails is split at a jump or a kink if it has one, and otherwise in the middle.
    ``start`` is at least 0, and ``name`` is what an error calls the function. ``values`` are
    those at the points, if they are known.
    """
    values, pieces = function(points) if values is None else values, list[Piece]()
    floor = _NEGLIGIBLE * end * np.abs(values).max(initial=0)
    left, right = np.array([start]), np.array([end])
    while len(left):
        if len(left) + len(pieces) > _MOST_PIECES:
            raise EngineLimitError(
                f"{name} is too rough: {_MOST_PIECES:,} polynomial pieces do not follow it.",
                "Replace a fast oscillation by its average.",
            )
        low, high = left * (1 + SLIVER) + SLIVER**2 * right, right * (1 - SLIVER)
        centre, radius = (low + high) / 2, (high - low) / 2
        seen = function(centre[:, None] + radius[:, None] * _POINTS)
        series = seen[:, ::2] @ _TO_SERIES
        misfit = np.abs(series @ _TO_POINTS - seen).max(axis=1)
        owner = np.searchsorted(low, points) - 1
        inside = (owner >= 0) & (points < high[owner])
        points, values, owner = points[inside], values[inside], owner[inside]
        fitted = chebyshev.chebval((points - centre[owner]) / radius[owner], series[owner].T, False)
        np.maximum.at(misfit, owner, np.abs(fitted - values))
        fails = (misfit > _MISFIT * np.abs(seen).max(axis=1)) & (misfit * radius > floor)
        fails &= radius > 4 * SLIVER * end
        constant = np.ptp(seen, axis=1) == 0
        for k in np.flatnonzero(~fails):
            terms = seen[k, :1] if constant[k] else series[k]
            pieces.append(Piece(float(left[k]), float(right[k]), terms))
        cuts = singular_points(function, low[fails], high[fails])
        left, right = np.sort(np.append(left[fails], cuts)), np.sort(np.append(cuts, right[fails]))
    return _joined(sorted(pieces, key=lambda piece: piece.start))


def singular_points(function: Function, low: Array, high: Array) -> Array:
    """A jump or a kink in each interval, or its middle if none is found.

    Each round zooms in 8 times on the largest second difference. That difference then stays as it
    is at a jump, falls 4 to 16 times at a kink, and falls 64 times elsewhere.
    """
    cuts, active, before = (low + high) / 2, np.arange(len(low)), np.zeros(len(low))
    first, last = low, high
    while len(active):
        points = low[:, None] + (high - low)[:, None] * _ZOOM
        seen, rows = function(points), np.arange(len(active))
        bends = np.abs(np.diff(seen, 2))
        worst = bends.argmax(axis=1)
        bend, low, high = bends[rows, worst], points[rows, worst], points[rows, worst + 2]
        singular = bend > before / 32
        # Either the points or, at a kink, the values have run out of digits.
        located = (high - low < SLIVER / 2 * high) | (bend < 1e-11 * np.abs(seen).max(axis=1))
        interior = (low > first[active]) & (high < last[active])
        found = singular & located & interior & (before > 0)
        cuts[active[found]] = points[rows, worst + 1][found]
        go_on = singular & ~located & (high > SLIVER * last[active])
        active, low, high, before = active[go_on], low[go_on], high[go_on], bend[go_on]
    return cuts


def _joined(pieces: list[Piece]) -> list[Piece]:
    """The same pieces, with neighbours that are one constant made one."""
    joined = pieces[:1]
    for piece in pieces[1:]:
        if len(piece.series) == 1 and np.array_equal(piece.series, joined[-1].series):
            joined[-1] = joined[-1]._replace(end=piece.end)
        else:
            joined.append(piece)
    return joined
