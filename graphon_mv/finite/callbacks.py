"""Users' functions of the matrix: estimates of the gradient, and observers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.native.transposes import add_transpose
from graphon_mv.objectives.arguments import require_defined
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.objectives.buffered.symmetric_products import (
    BufferedKernels,
    ProductBuffers,
    worth_halving,
)
from graphon_mv.objectives.evaluation import Entries, Kernels
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.objective import Objective
from graphon_mv.objectives.user_function import UserFunction
from graphon_mv.tensors import in_float64

Observer: TypeAlias = Objective | Callable[[Tensor], Any]


def user_gradient(
    gradient: Callable[..., Any], objective: Objective, rng: np.random.Generator
) -> Callable[[Tensor], Slope]:
    """Apply ``gradient(W)`` or ``gradient(W, rng)`` to each of a stack of matrices."""
    if not callable(gradient) or isinstance(gradient, Objective):
        raise TypeError(
            "gradient must be a function gradient(W, rng) that estimates DR, "
            f"got {checks.brief(gradient)}."
        )
    parameters = inspect.signature(gradient).parameters
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    named = {"rng": rng} if "rng" in parameters else {}
    unnamed = [rng] if len(required) > 1 and not named else []

    function, checked = _function_of_w(gradient, "gradient"), False

    def estimate(matrix: Tensor) -> Tensor:
        nonlocal checked
        given = function.call(matrix, *unnamed, **named)
        if not isinstance(given, Tensor):
            given = checks.real_array("gradient's result", given)
        slope = torch.as_tensor(given, dtype=matrix.dtype, device=matrix.device).detach()
        if slope.ndim and slope.shape != matrix.shape:
            raise ValueError(
                f"gradient gave shape {tuple(slope.shape)} for W of shape {tuple(matrix.shape)}. "
                "Return an estimate of DR = n²·∇R, in the shape of W."
            )
        slope = add_transpose(slope.expand_as(matrix), 0.5)
        if not checked:
            _refuse_plain_gradient(in_float64(slope), objective.derivative(matrix))
            checked = True
        return slope

    return lambda w: Slope(torch.stack([estimate(matrix) for matrix in w]).contiguous())


def _refuse_plain_gradient(estimate: Tensor, exact: Tensor) -> None:
    """Autograd gives ∇R, which would run the clock n² times too slowly without a sign of it."""
    entries, share = exact.numel(), (estimate * exact).sum() / exact.square().sum()
    # For ∇R, entries·share is 1. The margins allow for a noisy estimate.
    if estimate.norm() < exact.norm() / 4 and 0.2 < entries * share < 5:
        raise ValueError(
            f"gradient is about n² = {entries:,} times smaller than DR, so it looks like ∇R. "
            "Multiply it by W.numel()."
        )


def observed(observers: Mapping[str, Observer], w: Tensor) -> dict[str, Array]:
    """For each observer, one float64 number for each of a stack of symmetric matrices."""
    w = in_float64(w)
    entries = Entries({IDENTITY: w})
    halves = worth_halving(w)
    kernels = (
        BufferedKernels(entries, None, ProductBuffers(w)) if halves else Kernels(entries, None)
    )
    return {
        name: _values(observer, kernels, w)
        if isinstance(observer, Objective)
        else _results(name, observer, w)
        for name, observer in observers.items()
    }


@torch.no_grad()
def _values(objective: Objective, kernels: Kernels, w: Tensor) -> Array:
    return require_defined(objective.evaluate(kernels)[..., 0, 0], objective, w).cpu().numpy()


def _results(name: str, observer: Callable[[Tensor], Any], w: Tensor) -> Array:
    name = f"observe[{name!r}]"
    results = map(_function_of_w(observer, name).call, w)
    values = checks.real_array(name, [checks.real_array(name, result) for result in results])
    if values.size != len(w):
        raise ValueError(f"{name} must give one number, got shape {values.shape[1:]}.")
    return values.ravel()


def _function_of_w(function: Callable[..., Any], name: str) -> UserFunction:
    """Its other errors pass unchanged, so that a user can stop a run by raising one."""
    remedy = "For NumPy take W.numpy(force=True), and write an objective with its parentheses."
    return UserFunction(
        function, name, "a function of a torch tensor W", remedy, (TypeError, AttributeError)
    )
