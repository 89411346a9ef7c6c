"""Pseudo-arclength continuation of states at rest, and the places where a branch changes.

A branch is a curve in the space of *places*: the scaled moments, and then the parameter as a share
of its range. Each point is the state at rest on a plane across the curve, so a fold is no obstacle.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.response.newton import newton
from graphon_mv.response.spectrum import NEUTRAL, Spectrum
from graphon_mv.response.states import State

#: Lengths of a step. The longest draws a smooth curve, and a careful one nears a rate of 0.
_LONGEST, _CAREFUL, _SHORTEST = 0.04, 2e-3, 1e-8
#: The most that the tangent may turn in one step, in radians.
_TURN = 0.2
#: A turn that a step this short still shows is a corner, as from a kink in the parameter.
_CORNER = 1e-5
#: The step of the difference in the parameter. It steers the search, and sets no result.
_NUDGE = 1e-7
_MOST_POINTS = 2000


class Point:
    """A guess on the plane through ``target`` across ``normal``. It serves Newton's method.

    ``family`` gives the mean field at each share of the parameter's range.
    """

    def __init__(
        self,
        family: Callable[[float], CellClasses],
        state: State,
        share: float,
        normal: Tensor | None = None,
        target: Tensor | None = None,
    ) -> None:
        self.family, self.state, self.share = family, state, share
        self.tolerance, self.trust, self.spectrum = state.tolerance, state.trust, Spectrum(state, 1)
        self.unknowns = _appended(state.unknowns, share)
        self._weight = state.unknowns.numel() ** -0.5
        self.place = _appended(state.moments.T / state.spans * self._weight, share)
        #: By default, the plane of this parameter.
        self.normal = _appended(0 * state.unknowns, 1) if normal is None else normal
        self._target = self.place if target is None else target
        self.residual = _appended(state.residual, float(self.normal @ (self.place - self._target)))

    def with_unknowns(self, unknowns: Tensor) -> Self:
        """Another guess on the same plane."""
        return self.moved(unknowns, self.normal, self._target)

    def moved(
        self, unknowns: Tensor, normal: Tensor | None, target: Tensor | None = None, finer: int = 0
    ) -> Self:
        """A guess on another plane, by default through itself. No guess leaves the range."""
        share, old = min(max(float(unknowns[-1]), 0), 1), self.state
        state = type(old)(self.family(share), unknowns[:-1], old.level + finer, self.tolerance)
        return type(self)(self.family, state, share, normal, target)

    def solved(self, is_delicate: bool = False) -> Self | None:
        """The state at rest on this plane, if there is one close by.

        Near a branch point a small residual says little, so there it is taken down to rounding.
        """
        return newton(
            self,
            lambda new: bool((new.place - self.place).norm() > _LONGEST),
            12,
            1e-9 if is_delicate else 1e-5,
        )

    def finer(self) -> Self | None:
        """The same point at the next level."""
        return self.moved(self.unknowns, self.normal, self._target, 1).solved()

    @cached_property
    def jacobian(self) -> Tensor:
        """The residual's derivative in the unknowns."""
        along = self.normal[:-1].view_as(self.state.unknowns)[:, None] @ self.state.moves
        left = torch.vstack([self.state.jacobian, self._weight * along.flatten()])
        return torch.column_stack([left, self._in_share[0]])

    @cached_property
    def tangents(self) -> tuple[Tensor, Tensor]:
        """The derivatives of the unknowns and of the place in arclength, towards the normal."""
        unknowns = torch.linalg.solve_ex(
            self.jacobian, _appended(0 * self.state.unknowns, 1)
        ).result
        moves = self.state.moves @ unknowns[:-1].view_as(self.state.unknowns)[:, :, None]
        place = _appended(self._weight * moves, 0) + unknowns[-1] * self._in_share[1]
        return unknowns / place.norm(), place / place.norm()

    def way_to_wall(self) -> float:
        """The arclength in which the tangent would take some Γ to a wall that can hold it."""
        if not self.state.noise_fades:
            return math.inf
        (lo, hi), gamma = self.state.problem.box, self.state.moments[0]
        speeds = self.tangents[1][:-1].view(len(gamma), -1)[:, 0] * (hi - lo) / self._weight
        ways = torch.where(speeds > 0, hi - gamma, gamma - lo) / speeds.abs()
        return float(ways.where(speeds.abs() > NEUTRAL, math.inf).min())

    @cached_property
    def _in_share(self) -> tuple[Tensor, Tensor]:
        nudge = math.copysign(_NUDGE, 0.5 - self.share)
        other = self.with_unknowns(_appended(self.state.unknowns, self.share + nudge))
        return (other.residual - self.residual) / nudge, (other.place - self.place) / nudge


class Stop(NamedTuple):
    """A point of the branch, how to find it at the next level, and what happens there."""

    point: Point
    finer: Callable[[], "Stop | None"]
    event: str | None = None


def plain(point: Point) -> Stop:
    """A point at which nothing happens."""
    return Stop(point, lambda: plain(fine) if (fine := point.finer()) else None)


def follow(point: Point, settle: Callable[[Stop], Point]) -> None:
    """Give each stop to ``settle``, until the parameter leaves its range or Γ its box.

    ``settle`` returns the point at the level that proved to be enough.
    """
    point, step = settle(plain(point)), _LONGEST / 4
    for _ in range(_MOST_POINTS):
        while (ahead := _ahead(point, step)) is None:
            if (step := step / 2) < _SHORTEST:
                raise EngineLimitError(
                    "The branch breaks off: make_problem jumps, or the state is not isolated.",
                    "End interval before that.",
                )
        for stop in _events(point, ahead):
            settle(stop)
        is_end = ahead.share in (0, 1)
        # The short steps round a corner would add points that show nothing.
        before, point = point, settle(plain(ahead)) if is_end or step > 10 * _CORNER else ahead
        if is_end:
            return
        to_zero = _way_to_zero(before, point)
        step = min(1.5 * step, _LONGEST, max(1.2 * to_zero, _CAREFUL))
        if to_zero / 2 < (to_wall := point.way_to_wall()) < 2 * to_zero:
            if to_wall < _closest(point):
                settle(_on_wall(point))
                return
            step = min(step, 0.8 * to_wall)
    raise EngineLimitError(f"The branch has over {_MOST_POINTS} points.", "Shorten interval.")


def _on_wall(point: Point) -> Stop:
    """Where noise vanishes at a wall, a branch can end by meeting the one that lies on it."""
    way = point.way_to_wall()

    def finer() -> Stop | None:
        nearer = (fine := point.finer()) and _ahead(fine, way / 2)
        return _on_wall(nearer) if nearer else None

    end = point.moved(point.unknowns + way * point.tangents[0], point.normal)
    return Stop(end, finer, "branch_point")


def _ahead(point: Point, step: float) -> Point | None:
    """The next point, unless the step is too long to be sure that it is on the same branch."""
    slopes, tangent = point.tangents
    end = float(tangent[-1] > 0)
    room = (end - point.share) / float(tangent[-1]) if tangent[-1] else math.inf
    unknowns = point.unknowns + min(step, room) * slopes
    if not (unknowns - point.unknowns).abs().max() < 2 * point.trust:
        return None
    if room <= step:
        unknowns[-1] = end
    guess = point.moved(
        unknowns, _appended(0 * tangent[:-1], 2 * end - 1) if room <= step else tangent
    )
    if (found := guess.solved(step <= _CAREFUL)) is None or (room > step and found.share in (0, 1)):
        return None
    if room <= step:  # Newton's steps leave rounding in the share.
        found = found.moved(_appended(found.state.unknowns, end), guess.normal)
    miss = (found.place - point.place - min(step, room) * tangent).norm() / step
    is_smooth = miss <= _TURN and found.tangents[1] @ tangent > math.cos(_TURN)
    return found if is_smooth or (step < _CORNER and miss < 20) else None


def _way_to_zero(before: Point, now: Point) -> float:
    """The arclength in which some rate would reach 0, so that no pair of crossings is leapt."""
    count = min(len(before.spectrum.signs), len(now.spectrum.signs), now.spectrum.unstable + 4)
    old, new = (point.spectrum.signs[:count].real for point in (before, now))
    falls = (new * (new - old) < 0) & (np.abs(new) > NEUTRAL)
    shares = new[falls] / (old - new)[falls]
    return float((now.place - before.place).norm()) * shares.min(initial=math.inf)


def _events(left: Point, right: Point) -> Iterator[Stop]:
    """The folds, branch points and Hopf points within a step, with a plain point between two."""
    fewer, more = sorted([left.spectrum, right.spectrum], key=lambda each: each.unstable)
    stops, crossing = [], list(range(fewer.unstable, more.unstable))
    if _heading(left) * _heading(right) < 0:
        # The parameter also turns back where two mirror images meet at a pitchfork.
        is_fold = len({float(point.state.jacobian.slogdet().sign) for point in (left, right)}) > 1
        stops.append(_located(left, right, _heading, "fold" if is_fold else "branch_point"))
        if is_fold and crossing:
            crossing.remove(min(crossing, key=lambda k: abs(_rate(k, stops[0].point))))
    # Rates that a symmetry makes equal, and the two of a conjugate pair, cross together.
    for k in {round(_rate(k, left) - _rate(k, right), 8): k for k in crossing}.values():
        event = "hopf" if more.signs[k].imag else "branch_point"
        stop = _located(left, right, partial(_rate, k), event)
        if all((stop.point.place - s.point.place).norm() > _closest(left) / 4 for s in stops):
            stops.append(stop)
    stops.sort(key=lambda stop: float((stop.point.place - left.place).norm()))
    yield from stops[:1]
    for first, second in pairwise(stops):
        middle = (first.point.unknowns + second.point.unknowns) / 2
        if between := right.moved(middle, right.normal).solved():
            yield plain(between)
        yield second


def _heading(point: Point) -> float:
    return float(point.tangents[1][-1])


def _rate(k: int, point: Point) -> float:
    signs = point.spectrum.signs
    return float(signs[min(k, len(signs) - 1)].real)


def _located(
    left: Point, right: Point, test: Callable[[Point], float], event: str, tries: int = 0
) -> Stop:
    """The zero of ``test`` between two points, by false position.

    Newton's method and the tangent fail at a branch point itself. So both ends of the bracket stay
    a little off the zero, and the point is interpolated.
    """
    closest = min(_closest(left), float((right.place - left.place).norm()) / 5) / 2**tries
    a, b = left, right
    while True:
        length = float((b.place - a.place).norm())
        zero = min(max(test(a) / (test(a) - test(b)), 0), 1)
        if length < 4 * closest:
            break
        margin = max(closest / length, min(length, 0.1))
        inner = [_between(a, b, s) for s in (zero - margin, zero + margin) if 0 < s < 1]
        is_up = test(a) < test(b)
        points = [a, *inner, b]
        k = next((k for k, p in enumerate(points[1:]) if (test(p) > 0) == is_up), len(inner))
        a, b = points[k : k + 2]

    def finer() -> Stop | None:
        first, last = left.finer(), right.finer()
        return _located(first, last, test, event, tries + 1) if first and last else None

    return Stop(_between(a, b, zero, solve=False), finer, event)


def _closest(point: Point) -> float:
    """The distance from which a straight line errs by well under the tolerance."""
    return math.sqrt(point.tolerance) / 4


def _between(a: Point, b: Point, s: float, solve: bool = True) -> Point:
    """The point at the share s of the way, from Hermite's cubic."""
    chord, change = b.place - a.place, b.unknowns - a.unknowns
    first, last = (chord.norm() * point.tangents[0] - change for point in (a, b))
    unknowns = a.unknowns + s * change + s * (1 - s) * ((1 - s) * first - s * last)
    guess = b.moved(unknowns, chord / chord.norm())
    if (found := guess.solved(is_delicate=True) if solve else guess) is None:
        raise EngineLimitError("The branch is too rough to locate a bifurcation on it.")
    return found


def _appended(values: Tensor, last: float) -> Tensor:
    return torch.nn.functional.pad(values.flatten(), (0, 1), value=last)
