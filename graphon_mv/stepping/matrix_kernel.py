"""The hot loop of the finite system: noise, the wall rule and the mirror image, in one pass."""

from typing import Any

from graphon_mv.checks import Array
from graphon_mv.compiling import inlined
from graphon_mv.stepping.bits import fill_noise
from graphon_mv.stepping.noise import exponential_pair
from graphon_mv.stepping.scalar_math import TWO

#: The side of a square that is updated, and then transposed, within the cache.
TILE = 64


@inlined
def move_matrices(
    rule: Any,
    pair: Any,
    thread: int,
    threads: int,
    w: Array,
    gradient: Array,
    scale: Array,
    tau: float,
    constant: float,
    key: int,
    step: int,
    lo: float,
    hi: float,
    noisy: bool,
    uses_spread: bool,
    noise: Array,
    words: Array,
    copies: Array,
) -> float:
    """Step this thread's tiles of ``w``, of shape (replicas, n, n), and sum their increments.

    g is ``constant`` + the upper triangle of ``gradient``. ``scale`` is σ·√τ, of shape
    (replicas, 1, 1) or like ``w``. The last three arrays are working space, one for each thread.
    """
    replicas, n, _ = w.shape
    real, side = w.dtype.type, -(-n // TILE)
    tiles = side * (side + 1) // 2
    normal, spread, copy = noise[thread, 0], noise[thread, 1], copies[thread]
    total = 0.0
    for task in range(
        replicas * tiles * thread // threads, replicas * tiles * (thread + 1) // threads
    ):
        replica, (top, left) = task // tiles, _corner(task % tiles, side)
        bottom, right = min(top + TILE, n), min(left + TILE, n)
        height = bottom - top
        size = height * (right - left) if top < left else height * (height + 1) // 2
        if noisy:
            fill_noise(pair, normal, size, words[thread], key, task, step, 0)
            if uses_spread:
                fill_noise(exponential_pair, spread, size, words[thread], key, task, step, 1)
        used = 0
        for i in range(top, bottom):
            first = max(i, left)
            row, slope = w[replica, i, first:right], gradient[replica, i, first:right]
            z, e, kept = normal[used:], spread[used:], copy[i - top, first - left :]
            level = scale[replica, 0, 0]
            if scale.shape[1] > 1:
                level, own = real(1), scale[replica, i, first:right]
                for k in range(len(row)):
                    z[k], e[k] = z[k] * own[k], e[k] * own[k] * own[k]
            increments = real(0)
            for k in range(len(row)):
                increment = level * z[k] - real(tau) * (slope[k] + real(constant))
                end = rule(row[k], increment, TWO * level * level * e[k], real(lo), real(hi))[0]
                row[k] = kept[k] = end
                increments += increment
            total += increments
            used += len(row)
        for j in range(left, right):
            row = w[replica, j, top : min(bottom, j)]
            for k in range(len(row)):
                row[k] = copy[k, j - left]
    return total


@inlined
def _corner(tile: int, side: int) -> tuple[int, int]:
    """The first row and column of a tile, counting along the rows of the upper triangle."""
    row = 0
    while tile >= side - row:
        tile, row = tile - (side - row), row + 1
    return row * TILE, (row + tile) * TILE
