"""Graphons and laws that users give as functions of the labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphon_mv.checks import Array, real_array
from graphon_mv.errors import CALL_FAILURES, CallError
from graphon_mv.graphons.symmetry import worst_asymmetry


@dataclass(frozen=True)
class FunctionGraphon:
    """A user's ``f(x, y)``, checked wherever it is evaluated."""

    function: Callable[..., Any]
    name: str

    def __call__(self, x: Any, y: Any) -> Array:
        return evaluate_symmetric(self.name, self.function, x, y)

    def __repr__(self) -> str:
        return function_name(self.function)


def function_name(function: Callable[..., Any]) -> str:
    """A short name that is the same in every process."""
    return getattr(function, "__name__", type(function).__name__)


def evaluate_symmetric(name: str, function: Callable[..., Any], *arguments: Any) -> Array:
    """``function(..., x, y)``, refused unless it is finite and symmetric in x and y."""
    *rest, x, y = np.broadcast_arrays(*(np.asarray(a, dtype=np.float64) for a in arguments))
    values = _evaluate(name, function, *rest, x, y)
    mirrored = _evaluate(name, function, *rest, y, x)
    if (at := worst_asymmetry(values, mirrored)) is not None:
        raise ValueError(
            f"{name} is not symmetric: it is {values[at]:.9g} at (x, y) = ({x[at]:g}, {y[at]:g}) "
            f"but {mirrored[at]:.9g} at ({y[at]:g}, {x[at]:g}). Average f(x, y) and f(y, x)."
        )
    return (values + mirrored) / 2


def _evaluate(name: str, function: Callable[..., Any], *arguments: Array) -> Array:
    with np.errstate(all="ignore"):
        try:
            values = real_array(name, function(*(a.copy() for a in arguments)))
        except CALL_FAILURES:
            values = None
        # A function of scalars either fails on arrays or, like np.max([x, y]), collapses them.
        if values is None or values.shape != arguments[0].shape:
            try:
                each = map(function, *(a.ravel() for a in arguments))
                values = real_array("its result", list(each)).reshape(arguments[0].shape)
            except CALL_FAILURES as error:
                expected = f"a function of {len(arguments)} NumPy arrays that returns one number"
                raise CallError.of(name, f"{expected} for each entry", error) from error
    if not np.isfinite(values).all():
        at = tuple(np.argwhere(~np.isfinite(values))[0])
        x, y = arguments[-2][at], arguments[-1][at]
        raise ValueError(f"{name} is {values[at]} at (x, y) = ({x:g}, {y:g}). It must be finite.")
    return values
