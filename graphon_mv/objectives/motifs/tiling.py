"""How to slice a large contraction, and whether it can be done at all."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from graphon_mv import checks

#: More than this would take hours.
MOST_OPERATIONS = 1e13
#: Entries in one intermediate tensor: the most that stay in a cache of 4 MB, and the most that we
#: hold, which is 128 MB.
_CACHED, _HELD = 2**19, 2**24
#: Rough costs, in multiplications: of one call of torch, and of storing an entry that stays in the
#: cache or does not. They rank the tilings, and change a result only by rounding.
_CALL, _NEAR, _FAR = 5e5, 20, 60


class Work(NamedTuple):
    """The axes that each step reads and writes: Z for the stack, a and b for the result."""

    steps: tuple[tuple[str, str], ...]
    symmetric: bool


class Tiling(NamedTuple):
    """The ``shape`` (stack, rows, columns) of a tile. Tilings sort by memory, then time."""

    entries: float
    operations: float
    shape: tuple[int, ...]


@lru_cache(maxsize=1024)
def tiling(work: Work, count: int, size: int) -> Tiling:
    """The fastest tiling that fits in memory, for ``count`` kernels with ``size`` blocks a side."""
    return min(_estimate(work, count, size, shape) for shape in _shapes([count, size, size]))


@lru_cache(maxsize=256)
def require_feasible(works: tuple[Work, ...], count: int, size: int, name: str) -> None:
    """Refuse the contractions of the objective ``name`` if together they are hopeless."""
    tilings = [tiling(work, count, size) for work in works]
    operations = sum(tiles.operations for tiles in tilings)
    request = f"{name:.60} on {size} blocks a side"
    remedy = "Use a smaller motif, or fewer blocks: a lower n or resolution, or coarsen()."
    if operations > MOST_OPERATIONS:
        raise ValueError(
            f"{request} costs {operations:.1e} operations, but the limit is "
            f"{MOST_OPERATIONS:.0e}. {remedy}"
        )
    if (entries := max(tilings).entries) > _HELD:
        checks.require_memory(32 * entries, request, remedy)


def _shapes(shape: list[int]) -> Iterator[tuple[int, ...]]:
    """Halve the stack, then the rows, then the columns."""
    yield tuple(shape)
    for axis in range(3):
        while shape[axis] > 1:
            shape[axis] = -(-shape[axis] // 2)
            yield tuple(shape)


def _estimate(work: Work, count: int, size: int, shape: tuple[int, ...]) -> Tiling:
    lengths = dict(zip("Zab", shape, strict=True))

    def entries(axes: str) -> float:
        return math.prod(float(lengths.get(axis, size)) for axis in set(axes))

    tiles = count * size**2 / math.prod(shape)
    if work.symmetric:
        tiles *= (1 + shape[1] / size) / 2
    stored = [entries(written) for _, written in work.steps]
    operations = sum(entries(read) for read, _ in work.steps)
    operations += sum(_CALL + n * (_NEAR if n <= _CACHED else _FAR) for n in stored)
    return Tiling(max(_HELD, *stored), tiles * operations, shape)
