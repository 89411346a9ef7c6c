"""The usual graphons."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.functions import FunctionGraphon
from graphon_mv.graphons.step import StepGraphon, require_dense, symmetric_matrix
from graphon_mv.graphons.tables import for_each_row


def ripple(x: Array, y: Array) -> Array:
    """exp(-r)·cos²(2πr) with r = √(x² + y²): the start of the poster's figures."""
    r = np.sqrt(x * x + y * y)
    return np.exp(-r) * np.cos(2 * np.pi * r) ** 2


def constant(value: float) -> StepGraphon:
    """W(x, y) = ``value``: the limit of Erdős-Rényi graphs."""
    return StepGraphon([[checks.number("value", value)]]).made_from([[value]], None)


def block_model(values: Any, sizes: Any = None) -> StepGraphon:
    """W = ``values[i, j]`` on blocks whose widths are in proportion to ``sizes``, or equal."""
    if sizes is None:
        return StepGraphon(values)
    sizes = for_each_row(sizes, values, "sizes")
    matrix, widths = symmetric_matrix("values", values), _shares("sizes", sizes)
    if len(widths) != len(matrix):
        raise ValueError(
            f"sizes must have one entry for each of {len(matrix)} blocks, got {sizes}."
        )
    return StepGraphon(matrix, widths).made_from(values, sizes)


def complete_multipartite(parts: Any) -> StepGraphon:
    """W = 1 between different parts and 0 within each.

    ``parts`` is a number of equal parts, which gives Turán's graphon, or a list of their sizes.
    """
    widths = _shares("parts", parts) if checks.real_array("parts", parts).ndim else None
    size = checks.count("parts", parts) if widths is None else len(widths)
    require_dense(f"parts={size}", size**2)
    return StepGraphon(1 - np.eye(size), widths).made_from(None, None if widths is None else parts)


def half_graph() -> FunctionGraphon:
    """W(x, y) = 1 where ``|x - y|`` ≥ ½, and else 0.

    On a grid of 2k labels it is the half graph: vertex i is joined to k + j whenever i ≤ j.
    """
    return FunctionGraphon(half_graph_kernel, "half_graph")


def product(factor: Callable[[Array], Any] | None = None) -> FunctionGraphon:
    """W(x, y) = f(x)·f(y), for a function ``factor`` of NumPy arrays. By default W = xy."""
    if factor is not None and not callable(factor):
        raise TypeError(f"factor must be a function f(x), got {checks.brief(factor)}.")
    return FunctionGraphon(ProductKernel(factor or np.positive), "product")


def half_graph_kernel(x: Array, y: Array) -> Array:
    """The function behind `half_graph`."""
    return np.abs(x - y) >= 0.5 - 1e-12  # Rounding must not decide the ties on a grid.


@dataclass(frozen=True)
class ProductKernel:
    """The function behind `product`. Unlike a closure, it pickles."""

    factor: Callable[[Array], Any]

    def __call__(self, x: Array, y: Array) -> Array:
        return self.factor(x) * self.factor(y)


def _shares(name: str, sizes: Any) -> Array:
    lengths = checks.real_array(name, sizes, decimal=True)
    if lengths.ndim != 1 or not lengths.size or not (np.isfinite(lengths) & (lengths > 0)).all():
        raise ValueError(f"{name} must be a list of positive sizes, got {sizes}.")
    return lengths / lengths.sum()
