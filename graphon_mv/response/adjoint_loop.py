"""A tape's step and its transpose, compiled, for a gradient drift and a σ that reads t at most.

In Butcher's form, with Y₀ the state before the step and Y₄ the state after it,

    Kᵢ = Σₖ DₖF(Mᵢ)·Yᵢ·Rₖ - excessᵢ·decay·Yᵢ,        Yᵢ₊₁ = wᵢ·Y₀ + Σⱼ wᵢⱼ·Kⱼ for j ≤ i,

where Mᵢ are the moments of Yᵢ, and the excess is the part of D that the weights leave out. The mean
field couples the cells, so each stage is one pass over the `tiles`.
"""

from typing import Any, NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck.tiles import LANES, horner, read_moments, transported
from graphon_mv.native.compiling import contracted
from graphon_mv.native.lanes import zeros
from graphon_mv.native.load_store import load, store

STAGES = 4
#: A tile's slots hold K₀ to K₃, and from this one on Y₁ to Y₃.
_SUMS = STAGES
SLOTS = 2 * STAGES - 1


class Trail(NamedTuple):
    """Some steps on one basis, and what the way forward leaves for the way back."""

    decay: Array
    #: Rₖ and its transpose, in shape (2, features, modes, modes); and the matrix to the moments.
    rates: Array
    to_moments: Array
    box: tuple[float, float]
    #: Of shape (steps, stages, modes, 1 + stages).
    weights: Array
    #: The stages of all steps, one after another, are the first axis of these three.
    excess: Array
    moments: Array
    partials: Array
    #: Of shape (steps + 1, tiles, modes·lanes).
    states: Array


class Adjoints(NamedTuple):
    """Derivatives of several observed values, the *rows*."""

    #: In Y₁ to Y₄, of shape (rows·tiles, stages, modes·lanes). Those in Y₀ take the place of Y₄'s.
    sums: Array
    #: In the last stage's moments, of shape (features, rows, cells).
    moments: Array
    #: In each stage's partials and then its excess, of shape (stages, features + 1, rows, cells).
    partials: Array


class Cycles(NamedTuple):
    """A mean field that the loop finds itself, unless the `Gradient.polynomial` is empty."""

    polynomial: Array
    widths: Array
    areas: Array
    #: `Cells.index`.
    cell_at: Array
    #: What `horner` reads and what it writes, in shape (2, 2, size, lanes).
    kernels: Array


@contracted
def stages(
    product: Any,
    _: Any,
    thread: int,
    part: int,
    first: int,
    stop: int,
    trail: Trail,
    adjoints: Adjoints,
    scratch: Array,
    cycles: Cycles,
) -> float:
    """A range of stages: transposed and in reverse if there are rows, and else forward.

    They are on one tile, or with ``cycles`` on all. ``scratch`` has `SLOTS` for each tile.
    """
    rows, is_whole = adjoints.moments.shape[1], len(cycles.polynomial) > 0
    for index in range(stop - 1, first - 1, -1) if rows else range(first, stop, 1):
        if is_whole and not rows:
            gamma = trail.moments[index, 0]
            _mean_field(product, cycles, gamma, gamma[:0], trail.partials[index, 0])
        # A trail keeps one state for each step. The way back finds the other three again.
        again = (STAGES - 1) * (index % STAGES == STAGES - 1)
        for tile in range(part, len(scratch) if is_whole else part + 1):
            for each in range(index - again, index) if rows else range(index, index + 1):
                _forward(product, tile, each, trail, scratch[tile], not rows)
            for row in range(rows):
                _backward(product, tile, row, index, trail, scratch[tile], adjoints)
        for row in range(rows * is_whole):
            weights, out = adjoints.partials[index, 0, row], adjoints.moments[0, row]
            _mean_field(product, cycles, trail.moments[index, 0], weights, out)
    return 0.0


@contracted
def _forward(product: Any, tile: int, index: int, trail: Trail, slots: Array, reads: bool) -> None:
    step, i = divmod(index, STAGES)
    start = trail.states[step, tile]
    state = slots[_SUMS + i - 1] if i else start
    out = slots[_SUMS + i] if i < STAGES - 1 else trail.states[step + 1, tile]
    for k in range(len(trail.decay)):
        at, weights = k * LANES, trail.weights[step, i, k]
        rate = transported(product, trail.rates[1], k, trail.partials[index], tile, state)
        rate = rate - trail.excess[index] * trail.decay[k] * load(state, at, LANES, LANES)
        store(slots[i], at, rate, LANES)
        formed = weights[0] * load(start, at, LANES, LANES)
        for j in range(i + 1):
            if weights[1 + j]:
                formed = formed + weights[1 + j] * load(slots[j], at, LANES, LANES)
        store(out, at, formed, LANES)
    if reads:
        read_moments(product, trail.to_moments, out, tile, trail.moments[index + 1])
        gamma = trail.moments[index + 1, 0, tile * LANES : (tile + 1) * LANES]
        for cell in range(len(gamma)):
            gamma[cell] = min(max(gamma[cell], trail.box[0]), trail.box[1])


@contracted
def _backward(
    product: Any, tile: int, row: int, index: int, trail: Trail, slots: Array, adjoints: Adjoints
) -> None:
    (step, i), (features, rows, count) = divmod(index, STAGES), adjoints.moments.shape
    first, sums = row * count + tile * LANES, adjoints.sums[row * trail.states.shape[1] + tile]
    present, nothing = min(count - tile * LANES, LANES), zeros(LANES, np.float64)
    state = slots[_SUMS + i - 1] if i else trail.states[step, tile]
    weights, in_rate, out = trail.weights[step], slots[0], sums[i - 1]
    in_excess = nothing
    for k in range(len(trail.decay)):
        at = k * LANES
        latest = load(sums[i], at, LANES, LANES)  # It still lacks what its moments did.
        for feature in range(features):
            if trail.to_moments[feature, k]:
                in_moment = load(adjoints.moments, feature * rows * count + first, LANES, present)
                latest = latest + trail.to_moments[feature, k] * in_moment
                store(sums[i], at, latest, LANES)
        rate = direct = nothing
        for j in range(i, STAGES):
            later = load(sums[j], at, LANES, LANES)
            rate = rate + weights[j, k, 1 + i] * later
            if not i:
                direct = direct + weights[j, k, 0] * later
        store(in_rate, at, rate, LANES)
        rate = trail.decay[k] * rate
        in_excess = in_excess - rate * load(state, at, LANES, LANES)
        store(out, at, direct - trail.excess[index] * rate, LANES)
    store(adjoints.partials[index], features * rows * count + first, in_excess, present)
    for feature in range(features):
        force = load(trail.partials[index], feature * count + tile * LANES, LANES, present)
        in_force = nothing
        for k in range(len(trail.decay)):
            at, pulled = k * LANES, product(trail.rates[0, feature, k], in_rate)
            in_force = in_force + pulled * load(state, at, LANES, LANES)
            store(out, at, load(out, at, LANES, LANES) + force * pulled, LANES)
        store(adjoints.partials[index], feature * rows * count + first, in_force, present)


@contracted
def _mean_field(product: Any, cycles: Cycles, gamma: Array, weights: Array, out: Array) -> None:
    """DF(Γ) in each cell; or with ``weights``, `CompiledSteps.in_gamma`."""
    polynomial, widths, areas, index, kernels = cycles
    given, found = kernels[0][: 1 + (len(weights) > 0)], kernels[1]
    for i, j in np.ndindex(index.shape):
        given[0, i, j] = gamma[index[i, j]]
        if len(weights):
            given[1, i, j] = weights[index[i, j]] / areas[index[i, j]]
    horner(product, polynomial, widths, given, found)
    for i in range(len(index)):
        for j in range(i, len(index)):
            cell = index[i, j]
            if len(weights):
                out[cell] = found[1, i, j] * areas[cell]
            else:
                out[cell] = found[0, i, j] + polynomial[0]
