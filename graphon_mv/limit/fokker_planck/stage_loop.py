"""The stages of the explicit step, compiled, for a gradient drift and one D in all classes.

The mean field couples the classes between two stages, so each stage is one pass over them: it
finishes the last stage's rate, forms the next sum of `etdrk4.TABLEAU`, and reads that sum.
"""

from typing import Any, NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck import etdrk4
from graphon_mv.limit.fokker_planck.tiles import LANES, horner, product, read_moments, transported
from graphon_mv.native.compiling import contracted
from graphon_mv.native.lanes import total, zeros
from graphon_mv.native.load_store import load, store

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
    #: Those of the `CellClasses`.
    measures: Array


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
    #: Each tile's share of the mean squares of `Galerkin._error_squares`, in each measure.
    means: Array


class Coupling(NamedTuple):
    """How `CellClasses.partials` hands Γ to the objective. With no ``gamma`` the caller does so."""

    gamma: Array
    #: Where each cell, and below it the cell's mirror image, is in the flattened ``gamma``.
    places: Array
    offset: Array
    lo: float
    hi: float
    #: `Gradient.polynomial`, if the loop itself finds the forces. Then a row of Γ fills the lanes.
    polynomial: Array
    widths: Array


@contracted
def stages(
    product: Any,
    _: Any,
    thread: int,
    part: int,
    rows: tuple[int, int, int],
    h: float,
    exact: float,
    diffusion: float,
    slope: Array,
    constant: float,
    matrices: Matrices,
    work: Work,
    coupling: Coupling,
) -> float:
    """Rows of the tableau: on one tile, or with a polynomial on all tiles.

    ``rows`` holds the step's first row, and the range to do now. The forces on the last sum are
    ``work.partials``, or a matrix ``slope`` plus a ``constant``. Its D is ``diffusion``, of which
    the step takes the part ``exact`` exactly.
    """
    first, is_whole = rows[0], len(coupling.polynomial) > 0
    if rows[1] == WEIGH and not part:
        _weigh(matrices.decay, exact, diffusion, h, work.weights)
    for row in range(max(rows[1], first), rows[2]):
        if is_whole and row > first:
            horner(product, coupling.polynomial, coupling.widths, coupling.gamma, slope)
        for tile in range(part, len(work.tiles) if is_whole else part + 1):
            given = row, row > first, exact, diffusion, slope, constant
            _stage(product, thread, tile, *given, matrices, work, coupling)
    return 0.0


@contracted
def _stage(
    product: Any,
    thread: int,
    part: int,
    row: int,
    has_rate: bool,
    exact: float,
    diffusion: float,
    slope: Array,
    constant: float,
    matrices: Matrices,
    work: Work,
    coupling: Coupling,
) -> None:
    size, count, first = len(matrices.decay), work.moments.shape[1], part * LANES
    tile, latest, present = work.tiles[part], work.latest[thread], min(count - first, LANES)
    state, kept, nothing = tile[work.slots[SUM]], tile[work.slots[KEPT]], zeros(LANES, np.float64)

    # Unsigned indices spare the test for a negative one.
    cells = range(np.uint64(first), np.uint64(first + present))
    if len(slope) and has_rate:
        for cell in cells:
            work.partials[0, cell] = slope.flat[coupling.places[0, cell]] + constant
    for k in range(size if has_rate else 0):
        rate = transported(product, matrices.rates, k, work.partials, part, state)
        store(latest, k * LANES, rate + (2 * diffusion if k == size - 1 else 0.0), LANES)

    out, weighted_squares = (latest if row == GAP else state), nothing
    for k in range(size):
        weights, at = work.weights[row, k], k * LANES
        rate = transport = load(latest, at, LANES, LANES) if has_rate else nothing
        if diffusion != exact and has_rate:
            rate = rate - (diffusion - exact) * matrices.decay[k] * load(state, at, LANES, LANES)
        formed = weights[-1] * rate
        for term in STATE, FIRST, KEPT:
            if weights[term]:
                formed = formed + weights[term] * load(tile[work.slots[term]], at, LANES, LANES)
        if row == etdrk4.ADDS_TO_KEPT:
            rate = rate + load(kept, at, LANES, LANES)
        if row:  # The last is the new point's rate, which leaves out all decay.
            store(kept, at, transport if row == GAP else rate, LANES)
        store(out, at, formed, LANES)
        weighted_squares = weighted_squares + matrices.error_weights[k] * formed * formed

    if row == GAP:
        own, lower = matrices.to_tails[0], matrices.to_tails[1]
        tails = _squared_norm(own, out), _squared_norm(own, state), _squared_norm(lower, state)
        for kind, squares in enumerate((weighted_squares, *tails)):
            for k in range(len(matrices.measures)):
                measure = load(matrices.measures, k * count + first, LANES, present)
                work.means[part, kind, k] = total(squares * measure)
        return
    read_moments(product, matrices.to_moments, state, part, work.moments)
    gamma, places, offset, lo, hi = coupling[:5]
    if len(gamma):
        for cell in cells:
            read = min(max(work.moments[0, cell] + offset[0, cell], lo), hi)
            gamma.flat[places[0, cell]] = gamma.flat[places[1, cell]] = read


@contracted
def _squared_norm(columns: Array, rows: Array) -> Any:
    result = zeros(LANES, np.float64)
    for k in range(len(columns)):
        entry = product(columns[k], rows)
        result = result + entry * entry
    return result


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
