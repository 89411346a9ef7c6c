"""The L² norm of a step kernel."""

import numpy as np

from graphon_mv.checks import Array


def l2_norm(values: Array, widths: Array) -> float:
    """‖A‖₂ = (∫∫A²)^½."""
    return float(np.sqrt(np.einsum("ij,ij,j->i", values, values, widths) @ widths))
