"""The hot loop of the finite system: noise, the wall rule and the mirror image, in one pass."""

from typing import Any

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, total, zeros
from graphon_mv.native.load_store import load
from graphon_mv.native.squares import (
    AREA,
    SIDE,
    from_upper,
    load_square,
    outer,
    store_square,
    transpose,
)
from graphon_mv.stepping.noise.laws import fill_exponential
from graphon_mv.stepping.walls import mean_preserving_step

#: The side of a tile, whose noise is drawn at once and stays in the L1 cache.
TILE = 64
#: σ vanishes on a wall if it is under this share of σ at the entry: √sin(πx) is 1e-8 at x = 1.
_VANISHING = 1e-6


@inlined
def beside_nearest_wall(
    x: Tensor, pull: Tensor, noise: Tensor, scale: Tensor, on_wall: Tensor, lo: float, hi: float
) -> tuple[Tensor, Tensor]:
    """The start and the increment of a step, where σ·√τ is ``scale`` at x but ``on_wall`` there."""
    zero, is_upper = x * 0, x > (lo + hi) / 2
    wall = torch.where(is_upper, zero + hi, zero + lo)
    inwards = torch.where(is_upper, zero - 1, zero + 1)
    start, cut = mean_preserving_step(x, pull, noise, wall, inwards)
    vanishes = on_wall <= _VANISHING * scale
    return torch.where(vanishes, start, x), torch.where(vanishes, cut, pull + noise)


@inlined
def move_tile(
    rule: Any,
    fill: Any,
    thread: int,
    part: int,
    w: Array,
    upper: Array,
    constant: float,
    left_factor: Array,
    right_factor: Array,
    weights: Array,
    scale: Array,
    on_wall: Array,
    tau: float,
    step: int,
    key: int,
    lo: float,
    hi: float,
    reach: float,
    noisy: bool,
    uses_spread: bool,
    noise: Array,
) -> float:
    """Step one tile of ``w``, of shape (replicas, n, n), and sum its increments.

    The five arguments after ``w`` are a `Slope`, with empty arrays for its absent parts. ``scale``
    is σ·√τ, of shape (replicas, 1, 1) or like ``w``, and ``on_wall`` is empty or as in
    `pnsgd_step`. ``reach`` is the longest increment that the rule is given. ``noise`` is working
    space for each thread.
    """
    n, draws = w.shape[1], (noise[thread, 0], noise[thread, 1])
    replica, tile = divmod(part, tile_count(n))
    top, left = _corner(tile, n)
    bottom, right = min(top + TILE, n), min(left + TILE, n)
    rows, columns = -((top - bottom) // SIDE), -((left - right) // SIDE)
    size = AREA * (rows * columns if top < left else rows * (rows + 1) // 2)
    if noisy:
        fill(draws[0], size, key, part, step, 0)
        if uses_spread:
            fill_exponential(draws[1], size, key, part, step, 1)
    slope = upper[replica], constant, left_factor[replica], right_factor[replica], weights
    given = rule, w[replica], slope, scale[replica], on_wall[replica], tau, lo, hi, reach, draws
    used, increments = 0, 0.0
    for i in range(top, bottom, SIDE):
        for j in range(max(i, left), right, SIDE):
            if j + SIDE <= n:
                increments += _move_square(*given, used, i, j, SIDE, SIDE)
            else:
                increments += _move_square(*given, used, i, j, min(n - i, SIDE), n - j)
            used += AREA
    return increments


@inlined
def _move_square(
    rule: Any,
    w: Array,
    slope: tuple[Any, ...],
    scale: Array,
    on_wall: Array,
    tau: float,
    lo: float,
    hi: float,
    reach: float,
    draws: tuple[Array, Array],
    used: int,
    i: int,
    j: int,
    height: int,
    width: int,
) -> float:
    """Step the square whose corner is (i, j), with i ≤ j, and its mirror image."""
    upper, constant, left_factor, right_factor, weights = slope
    real, n = w.dtype.type, len(w)
    g = zeros(AREA, real) + constant
    if len(upper):
        g = g + load_square(upper, i, j, height, width)
    for k in range(len(weights)):
        column = load(left_factor, k * n + i, SIDE, height) * weights[k]
        g = g + outer(column, load(right_factor, k * n + j, SIDE, width))
    level = zeros(AREA, real) + scale[0, 0]
    if len(scale) > 1:
        level = load_square(scale, i, j, height, width)
    noise = level * convert(load(draws[0], used, AREA, AREA), real)
    x, increment, there = load_square(w, i, j, height, width), noise - tau * g, level
    if len(on_wall):
        there = load_square(on_wall, i, j, height, width)
        x, increment = beside_nearest_wall(x, -tau * g, noise, level, there, lo, hi)
    spread = 2 * level * there * convert(load(draws[1], used, AREA, AREA), real)
    end = rule(x, torch.clamp(increment, -reach, reach), spread, lo, hi)[0]
    if i == j:
        store_square(w, i, j, height, width, from_upper(end))
    else:
        store_square(w, i, j, height, width, end)
        store_square(w, j, i, width, height, transpose(end))
    return total(increment)


@inlined
def tile_count(n: int) -> int:
    """The tiles that cover an upper triangle."""
    side = -(-n // TILE)
    return side * (side + 1) // 2


@inlined
def _corner(tile: int, n: int) -> tuple[int, int]:
    """The first row and column of a tile, counting along the rows of the upper triangle."""
    row, side = 0, -(-n // TILE)
    while tile >= side - row:
        tile, row = tile - (side - row), row + 1
    return row * TILE, (row + tile) * TILE
