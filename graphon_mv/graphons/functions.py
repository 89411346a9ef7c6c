"""Graphons and laws that users give as functions of the labels."""

import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphon_mv import parameters
from graphon_mv.checks import Array, real_array
from graphon_mv.errors import CALL_FAILURES, CallError
from graphon_mv.graphons.symmetry import worst_asymmetry

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FunctionGraphon:
    """A user's ``f(x, y)``, checked wherever it is evaluated."""

    function: Callable[..., Any]
    name: str

    def __call__(self, x: Any, y: Any) -> Array:
        return evaluate_symmetric(self.name, self.function, x, y)

    def __repr__(self) -> str:
        return function_name(self.function)

    def one_sided(self, x: Array, y: Array) -> Array:
        """Its values, without the second call that tests their symmetry."""
        return _evaluate(self.name, self.function, x, y)

    def holds_parameters(self, labels: Array) -> bool:
        """Whether its values at the pairs of ``labels`` require grad."""
        pairs = np.broadcast_arrays(labels[:, None], labels)
        return parameters.held_by(_result(self.name, self.function, *pairs)[0])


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


def evaluate_followed(name: str, function: Callable[..., Any], *arguments: Any) -> "Tensor":
    """``function`` as a tensor, which autograd follows to the parameters that it holds."""
    *rest, x, y = np.broadcast_arrays(*arguments)
    results = [_result(name, function, *rest, *labels)[0] for labels in ((x, y), (y, x))]
    return parameters.as_tensor(results).mean(dim=0).reshape(x.shape)


def _evaluate(name: str, function: Callable[..., Any], *arguments: Array) -> Array:
    values = _result(name, function, *arguments)[1]
    if not np.isfinite(values).all():
        at = tuple(np.argwhere(~np.isfinite(values))[0])
        x, y = arguments[-2][at], arguments[-1][at]
        raise ValueError(f"{name} is {values[at]} at (x, y) = ({x:g}, {y:g}). It must be finite.")
    return values


@np.errstate(all="ignore")
def _result(name: str, function: Callable[..., Any], *arguments: Array) -> tuple[Any, Array]:
    """What ``function`` gives, and that as an array. It gets arrays, else tensors, else numbers."""
    call, shape = partial(parameters.reader().call, name, function), arguments[0].shape
    # A function of scalars either fails on arrays or, like np.max([x, y]), collapses them.
    # One that holds a parameter fails on arrays while autograd is on. Otherwise NumPy would take
    # it, and warn of how torch wraps the result, as it does for its own functions of tensors.
    strict = getattr(sys.modules.get("torch"), "enable_grad", nullcontext)()
    quiet = warnings.catch_warnings(action="ignore")
    for convert, context in (np.copy, strict), (parameters.as_tensor, quiet):
        with suppress(*CALL_FAILURES), context:
            result = call(*map(convert, arguments))
            if (values := real_array(name, result)).shape == shape:
                return result, values
    try:
        result = list(map(call, *(a.ravel() for a in arguments)))
        return result, real_array("its result", result).reshape(shape)
    except CALL_FAILURES as error:
        expected = f"a function of {len(arguments)} NumPy arrays that returns one number"
        raise CallError.of(name, f"{expected} for each entry", error) from error
