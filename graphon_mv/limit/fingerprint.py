"""Whether a result belongs to a problem.

Functions cannot be stored, and lambdas all print alike. So a result records the values of the
objective and of σ on fixed inputs, and the same problem is one that has the same values and box.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import CallError, RefusalError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem


def fingerprint(field: MeanField, horizon: float) -> Array:
    """The horizon; F; the size of its partials and of a user's drift; σ at nine times.

    Saved results hold these numbers, so their inputs must never change. A value that a user's
    function does not give there, or not on these cells, is NaN.
    """
    lo, hi = field.problem.box
    shares = np.random.default_rng(0).uniform(0.1, 0.9, field.cells.count)
    gamma = torch.tensor(lo + (hi - lo) * shares, device=field.device)

    def value() -> Any:
        return field.values({"": field.drift.potential}, lambda feature: feature(gamma))[""]

    def slope() -> Any:
        moments = torch.stack([feature(gamma) for feature in field.features])
        squares = field.unbuffered_partials(moments).square().mean()
        if field.drift.is_gradient:
            return squares
        x = torch.linspace(lo, hi, 5, dtype=torch.float64, device=field.device)
        drifts = [field.added_drift(share * horizon, x, gamma) for share in np.linspace(0, 1, 9)]
        return squares + (torch.stack(drifts).atan() + x.sin()).square().mean()

    def sigma(t: float) -> Any:
        return field.sigma(t, gamma).mean()

    sigmas = [_or_nan(sigma, share * horizon) for share in np.linspace(0, 1, 9)]
    return np.array([horizon, _or_nan(value), _or_nan(slope), *sigmas])


def differing_part(
    problem: Problem, widths: Array, box: Array, stored: Array, *, with_sigma: bool
) -> str | None:
    """The name of the first part of ``problem`` that is not that of a result, or else None."""
    if not np.array_equal(problem.box, box):
        return "box"
    field = MeanField(problem if with_sigma else problem.replace(sigma=0), Cells(widths))
    # The margin is for rounding on another processor.
    same = np.isclose(fingerprint(field, stored[0]), stored, rtol=1e-9, atol=0, equal_nan=True)
    if not same[:3].all():
        return "objective" if problem.drift.is_gradient else "drift"
    return "sigma" if with_sigma and not same.all() else None


def _or_nan(function: Callable[..., Any], *arguments: Any) -> float:
    try:
        with torch.no_grad():
            return float(function(*arguments))
    except (CallError, RefusalError):
        return np.nan
