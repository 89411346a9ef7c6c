"""σ² at thousands of times, and the pieces of time on which a polynomial follows it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError

#: From an array of times to σ² at each.
Squares: TypeAlias = Callable[[Array], Array]

#: A jump is located to this share of its time, which is 64 units in the last place.
SLIVER = 2.0**-46
#: The misfit allowed to a piece, as a share of σ² there. It is above float32's rounding.
_MISFIT = 1e-6
#: A misfit whose integral is below this share of horizon·max σ² is rounding.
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
    """σ² between two times, as a Chebyshev series. A constant has one term."""

    start: float
    end: float
    series: Array


def squares_of(sigma: Callable[[Any, Any], Any], gamma: Any) -> Squares:
    """t ↦ σ(t, ``gamma``)², with σ's sign. A matrix counts by a weighted mean of its entries."""
    is_matrix = isinstance(gamma, Tensor)
    # Unequal weights keep changes in two entries from cancelling.
    weights = 1.5 + torch.arange(gamma.numel()).to(gamma).square().sin() if is_matrix else None

    def square(t: Any) -> Any:
        level = sigma(t, gamma.clone() if is_matrix else gamma)
        if weights is not None and getattr(level, "ndim", 0) == 2 and len(level) > 1:
            level = torch.as_tensor(level).to(weights).flatten()
            return (level * level.abs()) @ weights / weights.sum()
        return level * abs(level)

    def batched(times: Tensor) -> Array:
        chunk = 2**22 // gamma.numel() + 1 if is_matrix else None
        found = torch.vmap(lambda t: torch.as_tensor(square(t)), chunk_size=chunk)(times)
        return found.to("cpu", torch.float64).numpy().reshape(len(times))

    # For 5,000 times these take about 0.3, 1 and 40 ms. A function that branches on t cannot be
    # batched, and one that calls torch on t needs a tensor. Only the last way is promised to work.
    ways: list[Callable[[Tensor], Array]] = [
        batched,
        lambda times: np.array([float(square(t)) for t in times.tolist()]),
        lambda times: np.array([float(square(t)) for t in times.unbind()]),
    ]

    @torch.no_grad()
    def squares(times: Array) -> Array:
        flat = torch.from_numpy(times.flatten())
        while len(ways) > 1:
            with suppress(Exception):
                return ways[0](flat).reshape(times.shape)
            del ways[0]
        return ways[0](flat).reshape(times.shape)

    return squares


def pieces_of(squares: Squares, start: float, end: float, times: Array) -> list[Piece]:
    """Split (start, end) until a polynomial on each piece agrees with σ² at all ``times`` in it.

    A piece that fails is split at a jump or a kink if it has one, and otherwise in the middle.
    """
    values, pieces = squares(times), list[Piece]()
    floor = _NEGLIGIBLE * end * np.abs(values).max(initial=0)
    left, right = np.array([start]), np.array([end])
    while len(left):
        if len(left) + len(pieces) > _MOST_PIECES:
            raise EngineLimitError(
                f"sigma changes too fast: {_MOST_PIECES:,} pieces do not follow it to t = {end:g}.",
                "Shorten times, or replace a fast oscillation by its root mean square.",
            )
        low, high = left * (1 + SLIVER) + SLIVER**2 * right, right * (1 - SLIVER)
        centre, radius = (low + high) / 2, (high - low) / 2
        seen = squares(centre[:, None] + radius[:, None] * _POINTS)
        series = seen[:, ::2] @ _TO_SERIES
        misfit = np.abs(series @ _TO_POINTS - seen).max(axis=1)
        owner = np.searchsorted(low, times) - 1
        inside = (owner >= 0) & (times < high[owner])
        times, values, owner = times[inside], values[inside], owner[inside]
        fitted = chebyshev.chebval((times - centre[owner]) / radius[owner], series[owner].T, False)
        np.maximum.at(misfit, owner, np.abs(fitted - values))
        fails = (misfit > _MISFIT * np.abs(seen).max(axis=1)) & (misfit * radius > floor)
        fails &= radius > 4 * SLIVER * end
        constant = np.ptp(seen, axis=1) == 0
        for k in np.flatnonzero(~fails):
            terms = seen[k, :1] if constant[k] else series[k]
            pieces.append(Piece(float(left[k]), float(right[k]), terms))
        cuts = _singular_points(squares, low[fails], high[fails])
        left, right = np.sort(np.append(left[fails], cuts)), np.sort(np.append(cuts, right[fails]))
    return _joined(sorted(pieces, key=lambda piece: piece.start))


def _singular_points(squares: Squares, low: Array, high: Array) -> Array:
    """A jump or a kink in each interval, or its middle if none is found.

    Each round zooms in 8 times on the largest second difference. That difference then stays as it
    is at a jump, falls 4 to 16 times at a kink, and falls 64 times where σ is smooth.
    """
    cuts, active, before = (low + high) / 2, np.arange(len(low)), np.zeros(len(low))
    first, last = low, high
    while len(active):
        times = low[:, None] + (high - low)[:, None] * _ZOOM
        seen, rows = squares(times), np.arange(len(active))
        bends = np.abs(np.diff(seen, 2))
        worst = bends.argmax(axis=1)
        bend, low, high = bends[rows, worst], times[rows, worst], times[rows, worst + 2]
        singular = bend > before / 32
        # Either the times or, at a kink, the values have run out of digits.
        located = (high - low < SLIVER / 2 * high) | (bend < 1e-11 * np.abs(seen).max(axis=1))
        interior = (low > first[active]) & (high < last[active])
        found = singular & located & interior & (before > 0)
        cuts[active[found]] = times[rows, worst + 1][found]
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
