"""The hot loop of the finite system: noise, the wall rule and the mirror image, in one pass."""

from functools import lru_cache
from typing import Any

import numpy as np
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
from graphon_mv.stepping.noise.draws import Draws
from graphon_mv.stepping.noise.laws import fill_exponential
from graphon_mv.stepping.walls import VANISHING, mean_preserving_step

#: The side of a tile, whose noise is drawn at once and stays in the L1 cache.
TILE = 64


@inlined
def beside_nearest_wall(
    x: Tensor, pull: Tensor, noise: Tensor, scale: Tensor, on_wall: Tensor, lo: float, hi: float
) -> tuple[Tensor, Tensor]:
    """The start and the increment of a step, where σ·√τ is ``scale`` at x but ``on_wall`` there."""
    zero, is_upper = x * 0, x > (lo + hi) / 2
    wall = torch.where(is_upper, zero + hi, zero + lo)
    inwards = torch.where(is_upper, zero - 1, zero + 1)
    start, cut = mean_preserving_step(x, pull, noise, wall, inwards)
    vanishes = on_wall <= VANISHING * scale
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
    there = load_square(on_wall, i, j, height, width) if len(on_wall) else level
    z = convert(load(draws[0], used, AREA, AREA), real)
    e = convert(load(draws[1], used, AREA, AREA), real)
    x = load_square(w, i, j, height, width)
    end, increment = _move(rule, x, g, level, there, z, e, len(on_wall) > 0, tau, lo, hi, reach)
    if i == j:
        store_square(w, i, j, height, width, from_upper(end))
    else:
        store_square(w, i, j, height, width, end)
        store_square(w, j, i, width, height, transpose(end))
    return total(increment)


@inlined
def _move(
    rule: Any,
    x: Tensor,
    g: Tensor,
    level: Tensor,
    there: Tensor,
    z: Tensor,
    e: Tensor,
    reads_entry: bool,
    tau: float,
    lo: float,
    hi: float,
    reach: float,
) -> tuple[Tensor, Tensor]:
    """The new entries and their free increments. σ·√τ is ``level``, and ``there`` on the wall."""
    noise = level * z
    increment = noise - tau * g
    if reads_entry:
        x, increment = beside_nearest_wall(x, -tau * g, noise, level, there, lo, hi)
    bounded = torch.clamp(increment, -reach, reach)
    return rule(x, bounded, 2 * level * there * e, lo, hi)[0], increment


def move_all(rule: Any, draws: Draws, w: Array, *arguments: Any) -> float:
    """The twin of `move_tile`, with its arguments. It works on the flattened upper triangles."""
    upper, constant, left, right, weights, scale, on_wall, tau, step, _, *limits = arguments[:13]
    i, j, places = _upper_triangle(w.shape[1])
    above = i * w.shape[1] + j

    def read(matrices: Array) -> Array:
        flat = matrices.reshape(len(w), -1)
        return flat if flat.shape[1] == 1 else flat.take(above, axis=1)

    g = np.full(1, constant, w.dtype) + (read(upper) if upper.size else 0)
    for k, weight in enumerate(weights):
        g = g + (left[:, k] * weight).take(i, axis=1) * right[:, k].take(j, axis=1)
    z, e = draws.at(step).reshape(2, len(w), -1).take(places, axis=2).astype(w.dtype)
    given = read(w), g, read(scale), read(on_wall if on_wall.size else scale), z, e
    tensors: Any = map(torch.from_numpy, given)
    end, increment = _move(rule, *(*tensors, on_wall.size > 0, tau, *limits))
    w[:, i, j] = w[:, j, i] = end.numpy()
    return float(increment.sum())


@lru_cache(1)
def _upper_triangle(n: int) -> tuple[Array, Array, Array]:
    """The row and the column of each entry, and the place of its noise among the tiles' draws."""
    i, j = np.triu_indices(n)
    down, across, side = i // TILE, j // TILE, -(-n // TILE)
    row, column = i % TILE // SIDE, j % TILE // SIDE
    columns = -(-np.minimum(n - across * TILE, TILE) // SIDE)
    tile = down * side + across - down * (down + 1) // 2
    square = row * columns + column - (down == across) * row * (row + 1) // 2
    return i, j, tile * tile_draws(n) + square * AREA + i % SIDE * SIDE + j % SIDE


def tile_draws(n: int) -> int:
    """The most draws that a tile takes."""
    rows = -(-n // SIDE)
    return TILE**2 if n > TILE else AREA * rows * (rows + 1) // 2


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
