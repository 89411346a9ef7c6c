"""The model, validated once for every engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.functions import FunctionGraphon, function_name
from graphon_mv.graphons.laws import Law, Replicas
from graphon_mv.graphons.starts import as_law
from graphon_mv.graphons.step import StepGraphon, block_widths
from graphon_mv.objectives.objective import Objective

#: Cells a side for a start that has no blocks of its own.
DEFAULT_RESOLUTION = 32


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Problem:
    """The model dX = -DR(Γ(t))(x, y) dt + σ dB + dL⁻ - dL⁺ on a box, with Γ = E[X | x, y].

    Parameters
    ----------
    objective : Objective
        R, such as ``triangle() - edge()``.
    initial
        A graphon in any form, a law (`Bernoulli`, `Quantile`), or an earlier result, which
        goes on from its last law or matrix with the clock back at 0.
    sigma : float or callable
        σ ≥ 0, or ``sigma(t, gamma)`` of a scalar tensor and a square one, which gives a number
        or a symmetric matrix. It may depend on averages of ``gamma``, such as its degrees.
    box : (float, float)
        The walls ``(lo, hi)``.
    """

    objective: Objective
    initial: Law
    sigma: float | Callable[[Tensor, Tensor], Any]
    box: tuple[float, float]

    def __init__(self, objective: Objective, initial: Any, *, sigma: Any, box: Any) -> None:
        if not isinstance(objective, Objective):
            raise TypeError(
                f"objective must be an Objective such as triangle() - edge(), got "
                f"{checks.brief(objective)}. Call it, with its parentheses, or wrap a torch "
                "function of the matrix in functional()."
            )
        object.__setattr__(self, "objective", objective)
        object.__setattr__(self, "initial", as_law(initial))
        object.__setattr__(self, "sigma", _checked_sigma(sigma))
        object.__setattr__(self, "box", _finite_box(box))
        objective.check_box(*self.box)
        self._check_start()

    @property
    def width(self) -> float:
        """hi - lo."""
        return self.box[1] - self.box[0]

    def __repr__(self) -> str:
        sigma = function_name(self.sigma) if callable(self.sigma) else self.sigma
        return f"Problem({self.objective}, initial={self.initial!r}, sigma={sigma}, box={self.box})"

    def cells(self, resolution: int | None = None) -> Cells:
        """The grid of a limit engine: ``resolution`` equal cells a side, or the start's blocks."""
        if resolution is None and self.initial.widths is not None:
            return Cells(self.initial.widths)
        size = DEFAULT_RESOLUTION if resolution is None else checks.count("resolution", resolution)
        checks.require_memory(100 * size**2, f"resolution={size}", "Lower it.")
        return Cells(block_widths(None, size))

    def inside_box(self, values: Array, x: Array, y: Array) -> Array:
        """Values of the start, several for each (x, y), refused if outside beyond rounding."""
        lo, hi = self.box
        slack = min(ROUNDING * max(abs(lo), abs(hi)), 1e-3 * self.width)
        if values.min() < lo - slack or values.max() > hi + slack:
            at = np.unravel_index(np.abs(values - (lo + hi) / 2).argmax(), values.shape)
            cell = at[:-1]
            raise ValueError(
                f"initial is {values[at]:g} at (x, y) = ({x[cell]:g}, {y[cell]:g}), outside "
                f"box=({lo:g}, {hi:g}). {self.initial.remedy}"
            )
        return values.clip(lo, hi)

    def sigma_at(self, t: float, gamma: Tensor) -> Tensor:
        """σ for kernels of shape (replicas, m, m), with shape (replicas, 1, 1) or their own."""
        if not callable(self.sigma):
            return gamma.new_full((len(gamma), 1, 1), self.sigma)
        return torch.stack([_call_sigma(self.sigma, t, kernel) for kernel in gamma])

    def _check_start(self) -> None:
        cells = self.cells()
        for law in self.initial.starts if isinstance(self.initial, Replicas) else [self.initial]:
            values, weights = law.atoms(*cells.labels, 16)
            means = (self.inside_box(values, *cells.labels) * weights).sum(axis=1)
        if callable(self.sigma):
            self.sigma_at(0, torch.from_numpy(cells.unpack(means))[None])


def require_problem(problem: Any) -> Problem:
    """Refuse anything but a `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a Problem(objective, initial, sigma=..., box=...), "
            f"got {checks.brief(problem)}."
        )
    return problem


def _checked_sigma(sigma: Any) -> Any:
    # A graphon takes two arguments too, so it would quietly be read at (t, gamma).
    names = getattr(getattr(sigma, "__code__", None), "co_varnames", ())[:2]
    is_graphon = isinstance(sigma, StepGraphon | FunctionGraphon) or names == ("x", "y")
    if is_graphon or getattr(sigma, "ndim", 0) == 2:
        raise TypeError(
            f"sigma must be a number or a function sigma(t, gamma), got the graphon "
            f"{checks.brief(sigma)}. To vary it with the labels, return a matrix in gamma's shape."
        )
    if callable(sigma):
        return sigma
    level = checks.number("sigma", sigma)
    if level < 0:
        raise ValueError(f"sigma must be at least 0, got {sigma}.")
    return level


def _finite_box(box: Any) -> tuple[float, float]:
    walls = checks.real_array("box", box, decimal=True)
    if walls.shape != (2,) or not np.isfinite(walls).all() or walls[0] >= walls[1]:
        raise ValueError(f"box must be two finite numbers (lo, hi) with lo < hi, got {box}.")
    return float(walls[0]), float(walls[1])


def _call_sigma(sigma: Callable[[Tensor, Tensor], Any], t: float, gamma: Tensor) -> Tensor:
    try:
        given = sigma(torch.tensor(t, dtype=torch.float64), gamma.clone())
        level = torch.as_tensor(given, dtype=gamma.dtype, device=gamma.device).detach()
    except (TypeError, RuntimeError, AttributeError) as error:
        raise TypeError(
            "sigma must be a number or a function sigma(t, gamma) of torch tensors, "
            f"but calling it gave: {error}"
        ) from error
    if level.numel() == 1:
        level = level.reshape(1, 1)
    elif level.shape != gamma.shape:
        raise ValueError(
            f"sigma gave shape {tuple(level.shape)} for a gamma of shape {tuple(gamma.shape)}. "
            "Return a number, or a symmetric matrix of gamma's shape."
        )
    if level.is_cpu:  # Reading a GPU's values would stall it on every step.
        _check_level(level.numpy(), t)
    return level


def _check_level(level: Array, t: float) -> None:
    lowest, highest = level.min(), level.max()
    if not 0 <= lowest <= highest < np.inf:
        raise ValueError(
            f"sigma gave {highest if lowest >= 0 else lowest:g} at t = {t:g}. "
            "It must stay finite and at least 0."
        )
    if level.size > 1 and np.abs(level - level.T).max() > 8 * ROUNDING * highest:
        raise ValueError(f"sigma gave an asymmetric matrix at t = {t:g}. It must be symmetric.")
