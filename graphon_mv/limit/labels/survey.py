"""A look at the start between the nodes of any rule: where it jumps, and how fine its detail is.

Two rules can be blind to the same feature and agree, so their gap alone proves nothing. The start
is therefore read densely along lines x = const, each with its own offset in y.
"""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_edges, block_of
from graphon_mv.limit.labels.rules import composite, midpoint
from graphon_mv.problem import Problem

_LINES, _SAMPLES = 32, 512
#: Samples times the square root of the goal. The survey's own error is then a hundredth of it.
_DENSITY = 8
_MOST_SAMPLES, _MOST_SUSPECTS = 2**13, 4096
#: Partial integrals of a resolved start err by less, even the survey's own.
_ALIASED = 2e-3
#: A smaller jump could not be told from a steep kink, or from float32's rounding.
_LEAST_JUMP = 1e-5
#: More breaks than this would leave no nodes to spare between them.
_MOST_BREAKS = 64
#: Each zoom reads this many points, and then closes in eight times.
_ZOOM_POINTS = 17
#: How closely a kink can be located while its bend is clear of rounding, and a jump.
_KINK_REACH, _JUMP_REACH = 1e-7, 1e-13
#: A law with infinitely many values is read at these levels.
_LEVELS = np.array([0.5, 0.11, 0.87])


class Survey:
    """What the start does along lines, in shares of the box, as far as matters for ``goal``.

    Attributes
    ----------
    jumps, kinks : arrays
        The labels y = c across which the start jumps, or its slope does, for a range of x.
    curve_jump, axis_jump : float
        The typical size of the jumps along other curves, and of those at ``jumps``. 0 for none.
    noise : float
        The error of the survey's own integrals, for a start with slopes of about 10.
    """

    def __init__(self, problem: Problem, labels: Array, goal: float = 1e-3) -> None:
        self._problem, self._least = problem, min(goal, 1e-3)
        self._least_jump = max(self._least, _LEAST_JUMP)
        self.jumps = self.kinks = np.empty(0)
        self.curve_jump = self.axis_jump = 0.0
        self._reliable = problem.initial.widths is None
        self.noise = 0.0
        if problem.initial.widths is not None:
            self.jumps = block_edges(problem.initial.widths)[1:-1]
            return
        count = int(np.clip(_DENSITY / goal**0.5, _SAMPLES, _MOST_SAMPLES))
        self.noise = 1 / count**2
        lines = np.append(
            (np.arange(_LINES) + spread_evenly(_LINES)) / _LINES,
            labels[:: len(labels) // _LINES + 1],
        )
        self._scan(lines, count)
        # The ends of a thin rectangle show only on a line that runs along it.
        edges = np.concatenate([[0], self.jumps, [1]])
        if (missed := np.histogram(lines, edges)[0] == 0).any():
            self._scan(np.append(lines, (edges[:-1] + edges[1:])[missed] / 2), count)
        if len(self.jumps):
            fine = composite(midpoint, count, self.jumps)
            values = self._read(np.arange(len(self._lines)), fine.nodes[None])
            self._fine = values, np.broadcast_to(fine.widths, values.shape)
        self._integrals = np.einsum("klz,lz->kl", powers(self._fine[0]), self._fine[1])

    def resolves(self, cells: Cells) -> bool:
        """Whether the step graphon on ``cells`` is near the start, and no alias of it."""
        if not self._reliable:
            return True
        values = self._read(np.arange(len(self._lines)), cells.nodes[None])
        fine, weights = self._fine
        sums = zip(np.cumsum(weights, axis=1), np.cumsum(fine * weights, axis=1), strict=True)
        true = [np.interp(block_edges(cells.widths)[1:], *pair) for pair in sums]
        gaps = np.cumsum(values * cells.widths, axis=1) - true
        return bool(np.sqrt(np.square(gaps).mean()) < _ALIASED)

    def quadrature_error(self, cells: Cells) -> float:
        """The RMS error of ``cells`` in the start's first three moments along the lines."""
        if not self._reliable:
            return 0.0
        values = self._read(np.arange(len(self._lines)), cells.nodes[None])
        gaps = np.einsum("klz,z->kl", powers(values), cells.widths) - self._integrals
        return float(np.sqrt(np.square(gaps).mean(axis=1).max()))

    def lost_covariance(self, cells: Cells) -> float:
        """The RMS over pairs of lines of what ∫W(x, z)W(x′, z) dz loses if cells are averaged."""
        if not self._reliable:
            return 0.0
        values = self._values[:_LINES]
        block = block_of(cells.widths, self._places.mean(axis=0))
        _, starts, block, counts = np.unique(block, True, True, True)
        deviations = values - (np.add.reduceat(values, starts, axis=1) / counts)[:, block]
        lost = np.einsum("az,bz->ab", deviations, deviations) / values.shape[1]
        return float(np.sqrt(np.square(lost[np.triu_indices(_LINES, 1)]).mean()))

    def _scan(self, lines: Array, count: int) -> None:
        # The last line, NaN, is the diagonal, which crosses every small community.
        self._lines = np.append(lines, np.nan)
        offsets = spread_evenly(len(self._lines))[::-1, None]
        self._places = (np.arange(count) + offsets) / count
        self._values = self._read(np.arange(len(self._lines)), self._places)
        weights = np.ones_like(self._values)
        weights[:, :1], weights[:, -1:] = 0.5 + offsets, 1.5 - offsets
        #: Values and weights, by line, of the rule that stands for the truth.
        self._fine = self._values, weights / count
        self._find_singularities()

    def _read(self, line: Array, y: Array) -> Array:
        """The start at the places ``y``, of shape (lines, places), on each of some lines."""
        x = self._lines[line, None]
        x, y = np.broadcast_arrays(np.where(np.isnan(x), y, x), y)
        return signature(self._problem, x, y, line[:, None])

    def _find_singularities(self) -> None:
        line, place = self._suspects()
        if not len(line):
            return
        reach = 1 / self._values.shape[1]
        while reach > _JUMP_REACH:
            before, (place, reach, bend) = reach, self._zoom(line, place, reach)
            # A second difference stays at a jump, falls like the spacing at a kink, and like its
            # square elsewhere. A kink counts if the slope changes by a hundred times the goal.
            is_jump, is_kink = bend >= self._least_jump, bend > 100 * self._least * reach
            if before > _KINK_REACH >= reach:
                self.kinks = _repeated(place[is_kink & ~is_jump], 4 * reach)
            kept = is_jump | (is_kink & (reach > _KINK_REACH))
            line, place = line[kept], place[kept]
            if not len(line):
                return
        self._sort_jumps(np.where(np.isnan(self._lines[line]), place, self._lines[line]), place)

    def _suspects(self) -> tuple[Array, Array]:
        """The lines and places at which the start bends, and differences grow with their order."""
        second = _bends(self._values)
        second, fourth = np.abs(second), np.abs(_bends(second))
        line, index = np.nonzero((second > self._least / 2) & (fourth >= second))
        kept = np.argsort(-second[line, index], kind="stable")[:_MOST_SUSPECTS]
        return line[kept], self._places[line[kept], index[kept]]

    def _zoom(self, line: Array, place: Array, reach: float) -> tuple[Array, float, Array]:
        """Close in on the largest second difference near each place, and give its size."""
        centre = place.clip(1.01 * reach + 1e-9, 1 - 1.01 * reach - 1e-9)
        points = centre[:, None] + reach * np.linspace(-1, 1, _ZOOM_POINTS) * 1.01
        bends = np.abs(_bends(self._read(line, points)))
        best = np.arange(len(line)), bends.argmax(axis=1)
        return points[best], reach * 2.02 / (_ZOOM_POINTS - 1), bends[best]

    def _sort_jumps(self, x: Array, y: Array) -> None:
        """A jump runs along an axis if it stays in its place when the line moves."""
        here, *moved = (
            _law_gap(self._problem, (x + shift).clip(1e-9, 1 - 1e-9), y)
            for shift in (0, -1e-6, 1e-6)
        )
        on_axis, sizes = np.maximum(*moved) >= self._least_jump, np.maximum.reduce([here, *moved])
        # A quantile can jump where the law does not, and then its integrals say nothing.
        real = sizes >= self._least_jump
        self._reliable = bool(real.all()) or not self._problem.initial.is_continuous
        self.jumps = np.unique(y[on_axis].round(11))
        self.jumps = self.jumps[np.diff(self.jumps, prepend=0) > 1e-10]
        if len(self.jumps) > _MOST_BREAKS:
            self.jumps, on_axis = np.empty(0), on_axis & False
        self.axis_jump, self.curve_jump = (
            float(np.median(sizes[kind])) if kind.any() else 0.0
            for kind in (on_axis, real & ~on_axis)
        )


def spread_evenly(count: int) -> Array:
    """Multiples of the golden ratio, modulo 1: as even as a grid, but in step with none."""
    return np.arange(1, count + 1) * (np.sqrt(5) - 1) / 2 % 1


def signature(problem: Problem, x: Array, y: Array, line: Array | int = 0) -> Array:
    """One number for the law at each (x, y), in shares of the box: its mean, or else a quantile."""
    law, shape = problem.initial, x.shape
    if law.is_continuous:
        levels = np.broadcast_to(_LEVELS[line % len(_LEVELS)], shape).reshape(-1, 1)
        values = law.quantiles(levels, x.ravel(), y.ravel())
    else:
        values = law.means(x.ravel(), y.ravel())
    return (values.reshape(shape) - problem.box[0]) / problem.width


def _law_gap(problem: Problem, x: Array, y: Array) -> Array:
    """The Wasserstein distance between the laws just below and just above each y."""
    law = problem.initial
    sides = (y - 1e-10).clip(min=0), (y + 1e-10).clip(max=1)
    if law.is_continuous:
        below, above = (np.sort(law.atoms(x, side, 64)[0]) for side in sides)
    else:
        below, above = (law.means(x, side)[:, None] for side in sides)
    return np.abs(above - below).mean(axis=1) / problem.width


def _repeated(places: Array, gap: float) -> Array:
    """The places at which three or more lines agree to within ``gap``, if they are few."""
    groups = np.split(places := np.sort(places), np.flatnonzero(np.diff(places) > gap) + 1)
    found = np.array([np.median(group) for group in groups if len(group) >= 3])
    return found[(found > 1e-4) & (found < 1 - 1e-4)] if len(found) <= _MOST_BREAKS else np.empty(0)


def _bends(values: Array) -> Array:
    """Second differences along each line, and 0 at its ends."""
    bends = np.zeros_like(values)
    bends[:, 1:-1] = np.diff(values, 2)
    return bends


def powers(values: Array) -> Array:
    """The first three powers of shares of the box, about its middle, along a new first axis."""
    centred, squares, cubes = stack = np.empty((3, *values.shape))
    np.subtract(values, 0.5, out=centred)
    np.multiply(np.square(centred, out=squares), centred, out=cubes)
    return stack
