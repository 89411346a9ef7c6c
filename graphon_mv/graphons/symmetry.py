"""The one test of symmetry."""

import numpy as np

from graphon_mv.checks import ROUNDING, Array

#: A share of the largest value. It leaves room for a product of float32 matrices, whose two
#: triangles are summed in different orders.
_ROUNDING_GAP = 8 * ROUNDING


def worst_asymmetry(
    values: Array, mirrored: Array | None = None, scale: float | None = None
) -> tuple[int, ...] | None:
    """The index at which finite ``values`` differ most from ``mirrored``; None if by rounding.

    By default ``mirrored`` is the transpose of each matrix in a stack, and the ``scale`` of
    rounding is the largest value.
    """
    mirrored = values.mT if mirrored is None else mirrored
    if np.array_equal(values, mirrored):  # The usual case needs no copies.
        return None
    gap = np.abs(values - mirrored)
    if gap.max() <= _ROUNDING_GAP * (scale or np.abs(values).max()):
        return None
    return tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)))
