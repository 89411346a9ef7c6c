"""A floor that averages out over 8×8 blocks, such as a fine checkerboard."""

import math

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.convert import block_averages
from graphon_mv.graphons.step import block_widths
from graphon_mv.studies.common.estimates import BLOCKS, block_means

#: Runs are kept on at most this many blocks a side, and only so many of them, to bound the memory.
_FINEST, DETAIL_RUNS = 64, 64
#: In standard errors. It is high since every time and every scale gets a chance.
_CLEAR = 4.5
#: When n doubles, a mean square keeps at most 1/2 of itself if it vanishes like n^(-½), and all of
#: itself if it is a floor. This power of the sizes' ratio lies between the two.
_LASTING = 1 / 2


def detail_blocks(n: int) -> int:
    """The blocks a side on which a run of size ``n`` is kept."""
    return min(n, _FINEST)


def detail_floor(previous: Array, last: Array, growth: float) -> float:
    """The RMS of a bias within the 8×8 blocks, if it is clear and has not shrunk; otherwise 0.

    The arrays are differences of shape (run, m, m) at the two largest sizes, whose ratio is
    ``growth``. Each scale is tested by itself, since the finer ones are far noisier.
    """
    found, size = 0.0, last.shape[-1]
    while size > BLOCKS:
        (before, _), (square, error) = (_mean_square(_detail(d, size)) for d in (previous, last))
        if square > max(_CLEAR * error, before * growth**-_LASTING):
            found = max(found, math.sqrt(square + 2 * error))
        size //= 2
    return found


def _detail(differences: Array, size: int) -> Array:
    """The means over ``size`` blocks a side, less those over 8 a side."""
    own, coarse, target = (block_widths(None, m) for m in (differences.shape[-1], BLOCKS, size))
    means = block_averages(block_means(differences, own), coarse, target)
    return (block_averages(differences, own, target) - means).reshape(len(differences), -1)


def _mean_square(runs: Array) -> tuple[float, float]:
    """That of their expectation, by products of distinct runs, and its standard error at 0."""
    count, mean = len(runs), runs.mean(axis=0)
    if count == 1:
        return float((mean**2).mean()), 0.0
    products = np.einsum("ri,si->rs", runs - mean, runs - mean) / len(mean)
    noise = np.trace(products) / (count - 1)
    pairs = products[np.triu_indices(count, 1)]
    # Few runs give few pairs, so the spread is at least that of independent entries.
    spread = max(pairs.std(), noise * math.sqrt(2 / len(mean)))
    return float((mean**2).mean() - noise / count), spread / math.sqrt(len(pairs))
