"""The hot loop of the limit: noise, the wall rule and the cells' statistics, in one pass.

``x`` has shape (rows, particles), with one row for each cell of each replica, in the box [0, 1].
``drift`` is b·dt, of shape (rows, 1) or like ``x``, and ``scale`` is σ·√dt for each row. Arguments
after ``step`` are settings, then working space with one entry for each thread.
"""

from typing import Any

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.compiling import inlined
from graphon_mv.stepping.bits import fill_noise, philox
from graphon_mv.stepping.lattice import bucket_count, fill_table, read_table, sort_into_buckets
from graphon_mv.stepping.noise import exponential_pair
from graphon_mv.stepping.scalar_math import ONE, TWO, ZERO

#: Particles that move together: few enough that their noise never leaves the L1 cache.
BLOCK = 2048

#: The rows of a summary. Local times are the cell's means so far.
MEAN, VARIANCE, LOCAL_TIME_LO, LOCAL_TIME_HI = range(4)


@inlined
def move_independently(
    rule: Any,
    pair: Any,
    thread: int,
    threads: int,
    x: Array,
    summary: Array,
    drift: Array,
    scale: Array,
    key: int,
    step: int,
    uses_spread: bool,
    noise: Array,
    words: Array,
) -> float:
    """Move this thread's rows one step, on independent noise."""
    rows, particles = x.shape
    normal, spread = noise[thread, 0], noise[thread, 1]
    together = max(1, BLOCK // particles)  # Short rows draw their noise at once.
    groups = -(-rows // together)
    for group in range(groups * thread // threads, groups * (thread + 1) // threads):
        members = min(together, rows - group * together)
        sums = _NO_SUMS
        for begin in range(0, particles, BLOCK):
            size = min(BLOCK, particles - begin)
            fill_noise(pair, normal, members * size, words[thread], key, group, step, begin)
            if uses_spread:
                fill_noise(
                    exponential_pair,
                    spread,
                    members * size,
                    words[thread],
                    key,
                    group,
                    step,
                    ~begin,
                )
            for k in range(members):
                row, own = group * together + k, (normal[k * size :], spread[k * size :])
                sums = _move_block(rule, x, summary, drift, scale, row, begin, own, sums)
    return 0.0


@inlined
def move_on_lattice(
    rule: Any,
    _: Any,
    thread: int,
    threads: int,
    x: Array,
    summary: Array,
    drift: Array,
    scale: Array,
    key: int,
    step: int,
    cells: int,
    noise: Array,
    tables: Array,
    buckets: Array,
    places: Array,
) -> float:
    """Move this thread's rows one step, on lattice noise."""
    rows, particles = x.shape
    own, table, bucket = (noise[thread, 0], noise[thread, 1]), tables[thread], buckets[thread]
    place, first = places[thread, : bucket_count(particles)], rows * thread // threads
    for row in range(first, rows * (thread + 1) // threads):
        if row == first or row % cells == 0:
            fill_table(table, philox(key, 0, row // cells, step, 0))
        word = np.int64(np.uint32(philox(key, 1, row, step, 0)[0]))
        start = word * (len(table) // 2 - particles + 1) >> 32
        sort_into_buckets(x[row], summary[MEAN, row], summary[VARIANCE, row], bucket, place, start)
        sums = _NO_SUMS
        for begin in range(0, particles, BLOCK):
            read_table(table, bucket[begin : min(begin + BLOCK, particles)], place, *own)
            sums = _move_block(rule, x, summary, drift, scale, row, begin, own, sums)
    return 0.0


_NO_SUMS = 0.0, 0.0


@inlined
def _move_block(
    rule: Any,
    x: Array,
    summary: Array,
    drift: Array,
    scale: Array,
    row: int,
    begin: int,
    noise: tuple[Array, Array],
    sums: tuple[float, float],
) -> tuple[float, float]:
    """Move a block of a row. ``sums`` carry the row's moments until its last block ends them."""
    particles, real = x.shape[1], x.dtype.type
    block, (normal, spread) = x[row, begin : begin + BLOCK], noise
    level, centre = scale[row], real(summary[MEAN, row])  # Centring keeps float32 sums accurate.
    shared, own = drift[row, 0], drift[row, begin:]
    shift = square = push_up = push_down = real(0)
    for i in range(len(block)):
        increment = (own[i] if drift.shape[1] > 1 else shared) + level * normal[i]
        end, up, down = rule(block[i], increment, TWO * level * level * spread[i], ZERO, ONE)
        block[i] = end
        shift, square = shift + (end - centre), square + (end - centre) * (end - centre)
        push_up, push_down = push_up + up, push_down + down
    share = 1 / particles
    summary[LOCAL_TIME_LO, row] += push_up * share
    summary[LOCAL_TIME_HI, row] += push_down * share
    first, second = sums[0] + shift * share, sums[1] + square * share
    if begin + BLOCK < particles:
        return first, second
    summary[MEAN, row] = torch.clamp(centre + first, ZERO, ONE)
    summary[VARIANCE, row] = max(second - first * first, 0.0)
    return _NO_SUMS
