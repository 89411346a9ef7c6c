"""Lattice sampling (array-RQMC): the particle of rank k in a cell gets the uniforms frac(k·α + s).

With a fresh random shift s, each particle's noise is still uniform and independent of its past.
But neighbours get very different noise, so a cell's errors cancel almost like 1/P, not 1/√P.

Starting at rank j is the same as shifting by j·α. So in the loop one table of noise serves all
the cells of a replica for a step, and each cell reads it from a random place.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import arange, join, shuffle, view
from graphon_mv.native.load_store import load, store
from graphon_mv.native.random_bits import philox
from graphon_mv.stepping.noise.laws import as_uniforms, exponential, gaussian, to_uniform

#: α for the normal and for the exponential, in units of 2⁻³²: the golden and the silver ratio.
_STRIDES = round(2**31 * (math.sqrt(5) - 1)), round(2**32 * (math.sqrt(2) - 1))
#: Ranks whose noise is made at once.
_RANKS = 16
_side_by_side = shuffle(k // 2 + k % 2 * _RANKS for k in range(2 * _RANKS))
_even, _odd = (shuffle(range(first, 2 * _RANKS, 2)) for first in (0, 1))
#: Entries of the table that are fetched before they are taken apart.
FETCHED = 256


def table_length(cells: int, particles: int) -> int:
    """Room for enough different starting places that cells seldom share their noise."""
    return -(-(particles + min(8 * (cells - 1), 4096)) // _RANKS) * _RANKS


@inlined
def bucket_count(particles: int) -> int:
    """Enough buckets that the disorder within them is below the lattice's own error.

    Each reads its own part of the table, and beyond 2048 those parts do not stay in the cache.
    """
    return min(particles, int(6 * math.sqrt(particles)), 2048)


@inlined
def _noise_of(rank: Any, shifts: tuple[Any, ...]) -> tuple[Any, Any]:
    normal = gaussian(to_uniform(rank * _STRIDES[0] + shifts[0], 24, 8))
    return normal, exponential(to_uniform(rank * _STRIDES[1] + shifts[1], 24, 8))


@inlined
def fill_table(table: Array, shifts: tuple[Any, ...]) -> None:
    """The normal and the exponential of each rank, side by side in one uint64."""
    for start in range(0, len(table), _RANKS):
        normal, spread = _noise_of(view(arange(_RANKS), np.uint32) + start, shifts)
        store(table, start, view(_side_by_side(join(normal, spread)), np.uint64), _RANKS)


@inlined
def sort_into_buckets(
    x: Array, mean: float, variance: float, buckets: Array, places: Array, first_place: int
) -> None:
    """A counting sort of particles in [0, 1], which moves none of them.

    It writes the bucket of each particle, and each bucket's first place in the table.
    """
    reach = 5 * math.sqrt(variance)
    low, high = max(mean - reach, 0.0), min(mean + reach, 1.0)
    real = x.dtype.type
    origin, density = real(low), real(len(places) / max(high - low, 1e-30))
    zero, last = real(0), real(len(places) - 1)
    for i in range(len(x)):
        bucket = (x[i] - origin) * density
        bucket = bucket if bucket > zero else zero  # In this order even a NaN gets a bucket.
        buckets[i] = np.int32(bucket if bucket < last else last)
    for k in range(len(places)):
        places[k] = 0
    for i in range(len(x)):
        places[buckets[i]] += 1
    total = first_place
    for k in range(len(places)):
        places[k], total = total, total + places[k]


@inlined
def read_table(
    table: Array, buckets: Array, places: Array, pairs: Array, normal: Array, spread: Array
) -> None:
    """Give each particle the next unused noise of its bucket. ``pairs`` is working space."""
    for begin in range(0, len(buckets), FETCHED):
        some = buckets[begin : begin + FETCHED]
        for i in range(len(some)):
            bucket = some[i]
            place = places[bucket]
            places[bucket], pairs[i] = place + 1, table[place]
        for start in range(0, len(some), _RANKS):
            both = view(load(pairs, start, _RANKS, _RANKS), np.float32)
            store(normal, begin + start, _even(both), _RANKS)
            store(spread, begin + start, _odd(both), _RANKS)


def lattice_noise(x: Array, mean: Array, variance: Array, cells: int, key: int, step: int) -> Array:
    """The twin of the functions above: the normals and exponentials of `move_on_lattice`."""
    (rows, particles), real = x.shape, x.dtype
    row, count, reach = np.arange(rows)[:, None], bucket_count(particles), 5 * np.sqrt(variance)
    low, high = np.maximum(mean - reach, 0)[:, None], np.minimum(mean + reach, 1)[:, None]
    density = (count / np.maximum(high - low, 1e-30)).astype(real)
    buckets = np.fmin(np.fmax((x - low.astype(real)) * density, 0), count - 1).astype(np.uint16)
    owners: Any = np.hstack([row // cells, row])  # Of the table's shifts, and of the row's start.
    words = philox(key, np.arange(2, dtype=np.uint64), owners, step, 0)
    first, second = (word.astype(np.uint32) for word in words[:2])
    start = first[:, 1:].astype(np.int64) * (table_length(cells, particles) - particles + 1) >> 32
    ranks = np.empty(x.shape, np.uint32)
    ranks[row, buckets.argsort(kind="stable")] = start + np.arange(particles)
    return np.stack(_noise_of(ranks, (first[:, :1], second[:, :1])))


def draw_lattice(x: Tensor, generator: torch.Generator) -> Tensor:
    """Both uniforms of each particle in the rows of ``x``, of shape (2, rows, particles)."""
    order = x.argsort(dim=-1)
    ranks = torch.empty_like(order).scatter_(
        -1, order, torch.arange(x.shape[-1], device=x.device).expand_as(order)
    )
    shifts = torch.randint(2**32, (2, len(x), 1), generator=generator, device=x.device)
    return as_uniforms(torch.stack([ranks * stride for stride in _STRIDES]) + shifts)
