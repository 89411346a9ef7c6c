"""One stage of the explicit step, compiled, for a gradient drift and one D in all classes.

The mean field couples the classes between two stages, so each stage is one pass over them: it
finishes the last stage's rate, forms the next sum of `etdrk4.TABLEAU`, and reads that sum.
A *tile* holds `LANES` classes, one mode after another.
"""

from typing import Any, NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck import etdrk4
from graphon_mv.native.compiling import contracted
from graphon_mv.native.lanes import zeros
from graphon_mv.native.load_store import load, store

#: Eight registers, which keep the multipliers busy.
LANES = 64
#: The slots of a tile: three terms of the tableau, and the sum last formed.
STATE, FIRST, KEPT, SUM = range(4)
#: Rows of the tableau: the new state's and its gap's. The pass before the first finds the weights.
WEIGH, NEW, GAP = -1, 3, 4


class Matrices(NamedTuple):
    """Those of an `Equation`, transposed."""

    decay: Array
    rates: Array
    to_moments: Array
    to_tails: Array
    error_weights: Array


class Work(NamedTuple):
    """What the passes write."""

    #: Of shape (tiles, slots, modes·lanes), and where each slot is at present.
    tiles: Array
    slots: Array
    #: The latest rate of the tile that each thread is at.
    latest: Array
    #: The tableau's weights for each mode.
    weights: Array
    #: Each of shape (features, classes).
    moments: Array
    partials: Array
    #: `Galerkin._error_squares`.
    squares: Array


class Coupling(NamedTuple):
    """How `CellClasses.partials` hands Γ to the objective. With no ``gamma`` the caller does so."""

    gamma: Array
    #: `Cells.flat_pairs`.
    places: Array
    offset: Array
    lo: float
    hi: float


@contracted
def stage(
    product: Any,
    _: Any,
    thread: int,
    part: int,
    row: int,
    has_rate: bool,
    h: float,
    exact: float,
    diffusion: float,
    slope: Array,
    constant: float,
    matrices: Matrices,
    work: Work,
    coupling: Coupling,
) -> float:
    """A ``row`` of the tableau on one tile.

    The forces on the last sum are ``work.partials``, or a matrix ``slope`` plus a ``constant``.
    Its D is ``diffusion``, of which the step takes the part ``exact`` exactly.
    """
    if row == WEIGH:
        if not part:
            _weigh(matrices.decay, exact, diffusion, h, work.weights)
        return 0.0
    size, count, first = len(matrices.decay), work.moments.shape[1], part * LANES
    tile, latest, present = work.tiles[part], work.latest[thread], min(count - first, LANES)
    state, kept, nothing = tile[work.slots[SUM]], tile[work.slots[KEPT]], zeros(LANES, np.float64)

    for cell in range(first, first + present * len(slope)):
        work.partials[0, cell] = slope.flat[coupling.places[0, cell]] + constant
    for k in range(size if has_rate else 0):
        rate = nothing + (2 * diffusion if k == size - 1 else 0.0)
        for feature in range(len(matrices.rates)):
            force = load(work.partials, feature * count + first, LANES, present)
            rate = rate + force * product(matrices.rates[feature, k], state)
        store(latest, k * LANES, rate, LANES)

    out, weighted_squares = (latest if row == GAP else state), nothing
    for k in range(size):
        weights, at = work.weights[row, k], k * LANES
        rate = transport = load(latest, at, LANES, LANES) if has_rate else nothing
        if diffusion != exact and has_rate:
            rate = rate - (diffusion - exact) * matrices.decay[k] * load(state, at, LANES, LANES)
        total = weights[-1] * rate
        for term in STATE, FIRST, KEPT:
            if weights[term]:
                total = total + weights[term] * load(tile[work.slots[term]], at, LANES, LANES)
        if row == etdrk4.ADDS_TO_KEPT:
            rate = rate + load(kept, at, LANES, LANES)
        if row:  # The last is the new point's rate, which leaves out all decay.
            store(kept, at, transport if row == GAP else rate, LANES)
        store(out, at, total, LANES)
        weighted_squares = weighted_squares + matrices.error_weights[k] * total * total

    if row == GAP:
        own, lower = matrices.to_tails[0], matrices.to_tails[1]
        store(work.squares, first, weighted_squares, present)
        for kind, to_tail, rows in (1, own, out), (2, own, state), (3, lower, state):
            store(work.squares, kind * count + first, _squared_norm(to_tail, rows), present)
        return 0.0
    for feature in range(len(matrices.rates)):
        moment = product(matrices.to_moments[feature], state)
        store(work.moments, feature * count + first, moment, present)
    gamma, places, offset, lo, hi = coupling
    for cell in range(first, first + present * len(gamma)):
        read = min(max(work.moments[0, cell] + offset[0, cell], lo), hi)
        gamma.flat[places[0, cell]] = gamma.flat[places[1, cell]] = read
    return 0.0


@contracted
def product(column: Array, rows: Array) -> Any:
    """Each class's row times a ``column``, of which symmetry makes half 0."""
    total = zeros(LANES, np.float64)
    for k in range(len(column)):
        if column[k]:
            total = total + column[k] * load(rows, k * LANES, LANES, LANES)
    return total


@contracted
def _squared_norm(columns: Array, rows: Array) -> Any:
    total = zeros(LANES, np.float64)
    for k in range(len(columns)):
        entry = product(columns[k], rows)
        total = total + entry * entry
    return total


@contracted
def _weigh(decay: Array, exact: float, first: float, h: float, weights: Array) -> None:
    for k in range(len(decay)):
        z = -exact * decay[k] * h
        phis = etdrk4.phi_functions(z / 2, h) + etdrk4.phi_functions(z, h)
        for row, term in np.ndindex(etdrk4.TABLEAU.shape[:2]):
            weights[row, k, term] = 0
            for function, phi in enumerate(phis):
                weights[row, k, term] += etdrk4.TABLEAU[row, term, function] * phi
        for row in range(len(weights)):  # The first rate lacks the decay that is not taken exactly.
            weights[row, k, STATE] -= (first - exact) * decay[k] * weights[row, k, FIRST]
