"""The usual graphons."""

import numpy as np

from graphon_mv.checks import Array


def ripple(x: Array, y: Array) -> Array:
    """exp(-r)·cos²(2πr) with r = √(x² + y²): the start of the poster's figures."""
    r = np.hypot(x, y)
    return np.exp(-r) * np.cos(2 * np.pi * r) ** 2
