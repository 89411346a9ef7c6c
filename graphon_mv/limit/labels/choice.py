"""Choosing cells whose error from the labels is within a goal."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain

from graphon_mv.limit.labels.grids import Grid, Grids
from graphon_mv.limit.labels.measurement import Measurement, Surrogate, measure
from graphon_mv.limit.labels.rules import midpoint
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.problem import DEFAULT_RESOLUTION

#: After the first they are twice a prime, so that the harmonics of a periodic start do not alias,
#: and no node lies at ½, where a symmetric start may be balanced between two fates.
_SIZES = DEFAULT_RESOLUTION, 38, 46, 62, 82, 94, 122, 158, 194, 254
#: The share of a tolerance that the labels aim for. The engine gets as much, in quadrature.
_AIM = math.sqrt(0.5)
#: By default, local times, spreads and densities may err this many times more than Γ before the
#: cells change for their sake. Results that share their cells are worth that, and it is reported.
_LENIENCE = 3
#: A front that is still forming yields to one finer grid. One that seems to need this many times
#: more cells has formed, and its error no longer falls.
_FRONT_GROWTH = 4
#: Down to this goal, midpoints do. A rule of higher order needs tracers at them as well.
_PLAIN_GOAL = 5e-4


def first_grid(grids: Grids, largest: int) -> Grid:
    """The smallest grid that resolves the start and integrates it well enough, or else the last."""
    plain = grids.grid(midpoint, DEFAULT_RESOLUTION)
    return _first_good(grids, chain([plain], _ladder(grids, 0, largest)), grids.goal)


def plain_grid(grids: Grids, largest: int) -> Grid:
    """The fewest cells that resolve the start, with their midpoints as nodes."""
    sizes = (size for size in _SIZES if size <= largest)
    return _first_good(grids, (grids.grid(midpoint, size) for size in sizes), math.inf)


def _first_good(grids: Grids, options: Iterable[Grid], goal: float) -> Grid:
    for grid in options:
        is_resolved = grids.crossing_jump or grids.survey.resolves(grid.cells)
        if is_resolved and grids.start_error(grid) <= goal:
            break
    return grid


def excess(found: Measurement, goal: float, insist: bool) -> float:
    """The error over what is allowed, for a ``goal`` that is a default or, if ``insist``, given."""
    return (found.error if insist else max(found.main_error, found.error / _LENIENCE)) / goal


def choose(grids: Grids, surrogate: Surrogate, largest: int, insist: bool) -> Measurement:
    """The first grid that meets the goal, or else the last with up to ``largest`` cells a side.

    With ``insist``, anything less is of no use, so the search ends once the goal is out of reach.
    """
    aim = grids.goal * (_AIM if grids.goal == grids.request.tolerance else 1)

    def finer(state: Refined[Measurement]) -> Measurement | None:
        last, size = state.fine, state.fine.grid.cells.size
        if (over := excess(last, aim, insist)) <= 1:
            return None
        wanted = size * over ** (1 / _order(state))
        if last.has_front and (state.errors or wanted > _FRONT_GROWTH * size):
            return None
        if insist and wanted > 3 * largest and (state.errors or grids.best_rule is midpoint):
            return None
        ladder = _ladder(grids, min(max(wanted, 1.1 * size), 2 * size, 0.95 * largest), largest)
        options = [grid for grid in ladder if grid.cells.size > size]
        if not state.errors and not last.has_front and last.grid.rule is midpoint:
            # A higher order may do without more cells.
            options[:0] = (grid for grid in _ladder(grids, 0, size) if grid.rule is not midpoint)
        enough = max(grids.start_error(last.grid), aim / 3)
        return measure(grids, grids.first_within(enough, options), surrogate) if options else None

    first = measure(grids, first_grid(grids, largest), surrogate)
    return refine(first, finer, lambda _, fine: excess(fine, aim, insist), 1).fine


def _ladder(grids: Grids, smallest: float, largest: int) -> Iterator[Grid]:
    """One grid of each size: by the rule of high order, if that is needed and does no worse."""
    rules = dict.fromkeys([grids.best_rule if grids.goal < _PLAIN_GOAL else midpoint, midpoint])
    for size in _SIZES:
        if smallest <= size <= largest and grids.can_afford(2 * size):
            yield grids.first_within(0, (grids.grid(rule, size) for rule in rules))


def _order(state: Refined[Measurement]) -> float:
    """The rate at which the error falls with the size: measured, once one rule has two sizes."""
    coarse, fine = state.coarse, state.fine
    if fine.has_front:
        return 1
    if coarse is fine or coarse.grid.rule is not fine.grid.rule:
        return 2 if fine.grid.rule is midpoint else 4
    sizes = fine.grid.cells.size / coarse.grid.cells.size
    return max(math.log(coarse.error / fine.error, sizes), 1)
