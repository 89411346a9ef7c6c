"""Users' functions of the matrix: estimates of the gradient, and observers."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.objectives.objective import Objective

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

    checked = False

    def estimate(matrix: Tensor) -> Tensor:
        nonlocal checked
        given = _call("gradient", gradient, matrix.clone(), *unnamed, **named)
        if not isinstance(given, Tensor):
            given = checks.real_array("gradient's result", given)
        slope = torch.as_tensor(given, dtype=matrix.dtype, device=matrix.device).detach()
        if slope.ndim and slope.shape != matrix.shape:
            raise ValueError(
                f"gradient gave shape {tuple(slope.shape)} for W of shape {tuple(matrix.shape)}. "
                "Return an estimate of DR = n²·∇R, in the shape of W."
            )
        slope = slope.expand_as(matrix)
        slope = (slope + slope.T) / 2
        if not checked:
            _refuse_plain_gradient(slope.double(), objective.derivative(matrix))
            checked = True
        return slope

    return lambda w: Slope(torch.stack([estimate(matrix) for matrix in w]).contiguous())


def _refuse_plain_gradient(estimate: Tensor, exact: Tensor) -> None:
    """Autograd gives ∇R, which would run the clock n² times too slowly without a sign of it."""
    entries, share = exact.numel(), (estimate * exact).sum() / exact.square().sum()
    if estimate.norm() < exact.norm() / 4 and 0.2 < entries * share < 5:
        raise ValueError(
            f"gradient is about n² = {entries:,} times smaller than DR, so it looks like ∇R. "
            "Multiply it by W.numel()."
        )


def observed(name: str, observer: Observer, w: Tensor) -> Array:
    """One float64 number for each of a stack of matrices."""
    if isinstance(observer, Objective):
        return observer(w).detach().cpu().numpy()
    name = f"observe[{name!r}]"
    results = (_call(name, observer, matrix.to(torch.float64, copy=True)) for matrix in w)
    values = checks.real_array(name, [checks.real_array(name, result) for result in results])
    if values.size != len(w):
        raise ValueError(f"{name} must give one number, got shape {values.shape[1:]}.")
    return values.ravel()


def _call(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise TypeError(
            f"{name} must be a function of a torch tensor W, but calling it gave: {reason}. "
            "For NumPy take W.numpy(), and write an objective with its parentheses."
        ) from error
