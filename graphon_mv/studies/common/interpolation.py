"""A kernel between its cells' midpoints, far more cheaply than by solving on finer cells."""

import numpy as np
from scipy.interpolate import make_interp_spline

from graphon_mv.graphons.step import StepGraphon, block_of, grid_labels, midpoints

#: Two rows have a jump between them if the slope there is this many times that on either side.
#: A smooth kernel that its cells resolve has ratios near 1.
_JUMP = 4


def interpolated(kernel: StepGraphon, size: int) -> StepGraphon:
    """The bicubic spline through a kernel's values, at the midpoints of ``size`` cells a side.

    A jump between two of the kernel's blocks is kept, with a spline on each side.
    """
    nodes = midpoints(kernel.widths)
    labels, values = grid_labels(size), kernel.values
    if len(nodes) == size and np.allclose(nodes, labels):
        return kernel
    slopes = np.linalg.norm(np.diff(values, axis=0), axis=1) / np.diff(nodes)
    beside = np.pad(slopes, 1)
    piece = np.cumsum([0, *(slopes > _JUMP * np.maximum(beside[:-2], beside[2:]))])
    piece_of_label = piece[block_of(kernel.widths, labels)]
    for _ in "xy":
        rows = []
        for k in np.unique(piece_of_label):
            own, at = piece == k, labels[piece_of_label == k]
            rows.append(make_interp_spline(nodes[own], values[own], min(own.sum() - 1, 3))(at))
        values = np.concatenate(rows).T
    return StepGraphon((values + values.T) / 2)
