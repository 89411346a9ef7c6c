"""The compiled twin of `particle_step`: noise, wall rule and the cells' statistics in one pass.

A ``scheme`` may add what depends on X, from ``tables``: b·dt, σ²·dt, an array that takes the first
particles' way, and the layers at kinks. The two tasks end with their settings, then working space
with one entry for each thread.
"""

from typing import Any, TypeAlias

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, first, total, width, zeros
from graphon_mv.native.load_store import load, store
from graphon_mv.native.random_bits import philox
from graphon_mv.native.tables import at_ends, evaluate, repeated
from graphon_mv.native.twins import in_python
from graphon_mv.stepping.noise.lattice import (
    bucket_count,
    fill_table,
    read_table,
    sort_into_buckets,
)
from graphon_mv.stepping.noise.laws import fill_exponential, fill_gaussian
from graphon_mv.stepping.particle_schemes import WAY_PARTS, additive_step, general_step

#: Particles that move together: few enough that their noise never leaves the L1 cache.
BLOCK = 2048
#: Lanes that move at once. A step is one long chain of operations, and with four vectors in flight
#: it takes half the time. More would not fit the registers. A block's end goes by single vectors.
WIDE, NARROW = 64, 16

#: The rows of a summary. Local times are the cell's means so far.
MEAN, VARIANCE, LOCAL_TIME_LO, LOCAL_TIME_HI = range(4)

#: ``x`` in the box [0, 1], with a row for each cell of each replica; its summary; ``gradient``, of
#: shape (rows, 1) or that of ``x``; σ in each row; and dt and √dt over the box's width. The free
#: increment is σ·√dt·Z - ``gradient``·dt.
State: TypeAlias = tuple[Array, Array, Array, Array, float, float]


@inlined
def constant_scheme(
    rule: Any, _: Any, place: Any, x: Any, pull: Any, level: Any, noise: Any
) -> Any:
    """Euler's step, for a drift and a σ that do not change on the way."""
    return rule(x, pull + level * noise[0], noise[1] * (2 * level * level), 0.0, 1.0)


@inlined
def additive_scheme(
    rule: Any, tables: Any, place: Any, x: Any, pull: Any, level: Any, noise: Any
) -> Any:
    """`additive_step`, with the drift from ``tables``."""
    given, layers = (tables, place[0], pull), len(tables[3])
    step, way = additive_step(rule, _pull_at, _layer_at, layers, given, x, level, *noise)
    _keep(tables[2], place, way)
    return step


@inlined
def general_scheme(
    rule: Any, tables: Any, place: Any, x: Any, pull: Any, level: Any, noise: Any
) -> Any:
    """`general_step`, with the drift and σ from ``tables``."""
    given, (lo, hi) = (tables, place[0], pull), at_ends(tables[1], place[0])
    walls = repeated(np.sqrt(lo), x), repeated(np.sqrt(abs(hi)), x)  # A sum may round to below 0.
    step, way = general_step(rule, _pull_at, _variance_at, given, x, walls, *noise)
    _keep(tables[2], place, way)
    return step


@inlined
def _pull_at(given: Any, x: Any) -> Any:
    tables, row, shared = given
    return evaluate(tables[0], row, x)[0] + shared


@inlined
def _variance_at(given: Any, x: Any) -> Any:
    tables, row, _ = given
    return evaluate(tables[1], row, x)


@inlined
def _layer_at(given: Any, k: int) -> tuple[Any, Any, Any]:
    tables, row, like = given
    place, below, above = tables[3][k, 0, row], tables[3][k, 1, row], tables[3][k, 2, row]
    return repeated(place, like), repeated(below, like), repeated(above, like)


def _keep_all(ways: Array, _: Any, way: tuple[Any, ...]) -> None:
    for kept, part in zip(ways, way, strict=True):
        kept[:] = part.numpy()[: len(kept), : kept.shape[1]]


@in_python(_keep_all)
@inlined
def _keep(ways: Array, place: tuple[int, int], way: tuple[Any, ...]) -> None:
    (_, rows, kept), (row, start) = ways.shape, place
    if row < rows and start < kept:
        for k in range(WAY_PARTS):
            store(ways, (k * rows + row) * kept + start, way[k], kept - start)


@inlined
def move_independently(
    rule: Any,
    scheme: Any,
    thread: int,
    group: int,
    state: State,
    tables: Any,
    step: int,
    key: int,
    uses_spread: bool,
    noise: Array,
) -> float:
    """Move a group of rows one step, on independent noise."""
    rows, particles = _rows_of(group, state[0]), state[0].shape[1]
    normal, spread = noise[thread, 0], noise[thread, 1]
    moments = _NO_MOMENTS
    for begin in range(0, particles, BLOCK):
        size = min(BLOCK, particles - begin)
        fill_gaussian(normal, len(rows) * size, key, group, step, begin)
        if uses_spread:
            fill_exponential(spread, len(rows) * size, key, group, step, ~begin)
        for k, row in enumerate(rows):
            own = normal[k * size :], spread[k * size :]
            moments = _move_block(rule, scheme, state, tables, row, begin, own, moments)
    return 0.0


@inlined
def move_on_lattice(
    rule: Any,
    scheme: Any,
    thread: int,
    group: int,
    state: State,
    tables: Any,
    step: int,
    key: int,
    _: bool,
    cells: int,
    noise: Array,
    lattices: Array,
    stamps: Array,
    buckets: Array,
    places: Array,
    pairs: Array,
) -> float:
    """Move a group of rows one step, on lattice noise. ``stamps`` tell whose table is at hand."""
    x, summary, particles = state[0], state[1], state[0].shape[1]
    own, table, bucket = (noise[thread, 0], noise[thread, 1]), lattices[thread], buckets[thread]
    place = places[thread, : bucket_count(particles)]
    for row in _rows_of(group, x):
        replica = row // cells
        stamp = step * len(x) + replica + 1
        if stamps[thread, 0] != stamp:
            fill_table(table, philox(key, np.uint64(0), replica, step, 0))
            stamps[thread, 0] = stamp
        word = np.int64(np.uint32(philox(key, np.uint64(1), row, step, 0)[0]))
        start = word * (len(table) - particles + 1) >> 32
        sort_into_buckets(x[row], summary[MEAN, row], summary[VARIANCE, row], bucket, place, start)
        moments = _NO_MOMENTS
        for begin in range(0, particles, BLOCK):
            some = bucket[begin : min(begin + BLOCK, particles)]
            read_table(table, some, place, pairs[thread], *own)
            moments = _move_block(rule, scheme, state, tables, row, begin, own, moments)
    return 0.0


@inlined
def rows_together(particles: int) -> int:
    """The rows in a group: short ones share a block of noise."""
    return max(1, BLOCK // particles)


@inlined
def _rows_of(group: int, x: Array) -> range:
    together = rows_together(x.shape[1])
    return range(group * together, min((group + 1) * together, len(x)))


_NO_MOMENTS = 0.0, 0.0


@inlined
def _move_block(
    rule: Any,
    scheme: Any,
    state: State,
    tables: Any,
    row: int,
    begin: int,
    noise: tuple[Array, Array],
    moments: tuple[float, float],
) -> tuple[float, float]:
    """Move a block of a row. ``moments`` carry the row's own until its last block ends them."""
    x, summary, gradient, sigma, drift_scale, noise_scale = state
    particles, real = x.shape[1], x.dtype.type
    block, centre = x[row, begin : begin + BLOCK], real(summary[MEAN, row])
    own = gradient[row, begin:] if gradient.shape[1] > 1 else gradient[row, :0]
    forces = -drift_scale * gradient[row, 0], own, drift_scale, noise_scale * sigma[row]
    given = rule, scheme, tables, (row, begin), block, forces, noise, centre
    whole = len(block) // WIDE * WIDE
    if tables is None:  # So short a chain gains nothing from the width, which is slow to compile.
        wide = _move_span(*given, zeros(NARROW, real), 0, whole, True)
    else:
        wide = _move_span(*given, zeros(WIDE, real), 0, whole, True)
    rest = _move_span(*given, zeros(NARROW, real), whole, len(block), False)
    sums = wide[0] + rest[0], wide[1] + rest[1], wide[2] + rest[2], wide[3] + rest[3]
    share = 1 / particles
    summary[LOCAL_TIME_LO, row] += sums[2] * share
    summary[LOCAL_TIME_HI, row] += sums[3] * share
    shift, square = moments[0] + sums[0] * share, moments[1] + sums[1] * share
    if begin + BLOCK < particles:
        return shift, square
    summary[MEAN, row] = np.minimum(np.maximum(centre + shift, 0.0), 1.0)
    summary[VARIANCE, row] = max(square - shift * shift, 0.0)
    return _NO_MOMENTS


@inlined
def _move_span(
    rule: Any,
    scheme: Any,
    tables: Any,
    corner: tuple[int, int],
    block: Array,
    forces: tuple[float, Array, float, float],
    noise: tuple[Array, Array],
    centre: float,
    zero: Any,
    begin: int,
    stop: int,
    is_whole: bool,
) -> tuple[float, ...]:
    """Move a span by lanes like ``zero``. It gives the sums of X - centre, its square and ΔL∓."""
    real, lanes, (shared, own, drift_scale, level) = block.dtype.type, width(zero), forces
    shifts = squares = ups = downs = zero
    for start in range(begin, stop, lanes):
        count, drift = lanes if is_whole else stop - start, zero + shared
        if len(own):
            drift = convert(load(own, start, lanes, count), real) * -drift_scale
        normal = convert(load(noise[0], start, lanes, lanes), real)
        exponential = convert(load(noise[1], start, lanes, lanes), real)
        x, place = load(block, start, lanes, count), (corner[0], corner[1] + start)
        end, up, down = scheme(rule, tables, place, x, drift, zero + level, (normal, exponential))
        store(block, start, end, count)
        shift = first(end - centre, count)  # Centring keeps float32 sums accurate.
        shifts, squares = shifts + shift, squares + shift * shift
        ups, downs = ups + first(up, count), downs + first(down, count)
    return total(shifts), total(squares), total(ups), total(downs)
