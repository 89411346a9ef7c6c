"""Figures of graphons, results and studies.

Each function draws on ``ax``, or on a new pyplot figure, and returns its axes. Fonts and line
colours follow your matplotlib settings, which are left as they are.
"""

from graphon_mv.plot.bands import band
from graphon_mv.plot.branches import branches
from graphon_mv.plot.entries import histogram, paths
from graphon_mv.plot.kernels import animation, comparison, kernel, strip
from graphon_mv.plot.networks import layers, losses
from graphon_mv.plot.plane import edge_triangle, triangle_bounds
from graphon_mv.plot.rates import gaps

__all__ = [
    "animation",
    "band",
    "branches",
    "comparison",
    "edge_triangle",
    "gaps",
    "histogram",
    "kernel",
    "layers",
    "losses",
    "paths",
    "strip",
    "triangle_bounds",
]
