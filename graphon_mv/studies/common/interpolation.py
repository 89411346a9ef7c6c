"""Finer cells for a smooth kernel, far more cheaply than by solving on them."""

import numpy as np

from graphon_mv.graphons.step import StepGraphon


def interpolated(kernel: StepGraphon, size: int) -> StepGraphon:
    """The bilinear function through the midpoints of equal cells, on ``size`` cells a side.

    For a smooth kernel on m cells it errs like 1/m², where the step kernel errs like 1/m.
    """
    return kernel if size <= kernel.size else resampled(kernel, size)


def resampled(kernel: StepGraphon, size: int) -> StepGraphon:
    """That bilinear function at the midpoints of ``size`` cells a side, even if they are fewer."""
    places = (np.arange(size) + 0.5) * (kernel.size / size) - 0.5
    left = np.floor(places).astype(int).clip(0, kernel.size - 2)
    share, values = (places - left)[:, None], kernel.values
    for _ in "xy":
        values = (values[left] * (1 - share) + values[left + 1] * share).T
    return StepGraphon((values + values.T) / 2)
