"""Recognising a relabelled copy, by colour refinement with backtracking."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from graphon_mv.checks import Array
from graphon_mv.graphons.step import StepGraphon

#: The search gives up after this many rounds for each block, or multiplications in all.
_MOST_ROUNDS = 200
_MOST_WORK = 10**10


def find_isomorphism(a: StepGraphon, b: StepGraphon) -> Array | None:
    """An order with ``b.permuted(order)`` equal to ``a``, at least in float32; or else None."""
    if a.size != b.size:
        return None
    values = np.stack([a.values, b.values])
    ranked = np.sort(values.reshape(2, -1))
    if not np.array_equal(*ranked.astype(np.float32)):
        return None
    bits = _bits(values if np.array_equal(*ranked) else values.astype(np.float32))
    search = _Search(bits)
    branches = [iter([_mix(_bits(np.array([a.widths, b.widths], dtype=np.float32)))])]
    while branches and search.rounds_left > 0:
        start = next(branches[-1], None)
        if start is None:
            branches.pop()
        elif (colours := search.refine(start)) is None:
            continue
        elif len(np.unique(colours[0])) < a.size:
            branches.append(_guesses(colours))
        else:
            order = np.argsort(colours[1])[np.argsort(np.argsort(colours[0]))]
            if np.array_equal(bits[0], bits[1][order][:, order]):
                return order
    return None


class _Search:
    """Colours are 64-bit hashes, of shape (2, size): one row for each graphon."""

    def __init__(self, bits: Array) -> None:
        # If most entries share a value, it is the median. Subtracting it makes the links sparse.
        background = np.sort(bits[0], axis=None)[[bits[0].size // 2]]
        self.links = [sparse.csr_array(_mix(side) - _mix(background)) for side in bits]
        self.rounds_left = min(_MOST_ROUNDS * bits.shape[1], _MOST_WORK // (self.links[0].nnz + 1))

    def refine(self, colours: Array) -> Array | None:
        """Split colours by what each block sees of the others. None if the two sides differ."""
        count = 0
        while True:
            self.rounds_left -= 1
            seen = np.stack([links @ row for links, row in zip(self.links, colours, strict=True)])
            colours = _mix(_mix(colours) + seen)
            ranked = np.sort(colours, axis=1)
            if not np.array_equal(*ranked):
                return None
            before, count = count, 1 + int(np.count_nonzero(np.diff(ranked[0])))
            if count <= before:
                return colours


def _guesses(colours: Array) -> Iterator[Array]:
    """Pair one block of the largest colour with each of its possible partners in turn."""
    palette, counts = np.unique(colours[0], return_counts=True)
    chosen = colours == palette[counts.argmax()]
    for partner in np.flatnonzero(chosen[1]):
        guess = colours.copy()
        guess[[0, 1], [chosen[0].argmax(), partner]] ^= np.uint64(2**64 - 1)
        yield guess


def _bits(values: Array) -> Array:
    return np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # The sum turns -0.0 into 0.0.


def _mix(keys: Array) -> Array:
    """A 64-bit hash: SplitMix64's output function."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)
