"""The model, validated once for every engine."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.box import finite_box, furthest_outside
from graphon_mv.checks import Array
from graphon_mv.dynamics import Diffusion, Drift
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Law, Replicas
from graphon_mv.graphons.starts import as_law
from graphon_mv.graphons.step import block_widths
from graphon_mv.objectives.objective import Objective
from graphon_mv.tensors import plain_torch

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
    drift: Drift = field(init=False)
    diffusion: Diffusion = field(init=False)

    @plain_torch()
    def __init__(self, objective: Objective, initial: Any, *, sigma: Any, box: Any) -> None:
        self._set(Drift(objective, finite_box(box)), as_law(initial), Diffusion(sigma))
        self._check_start()

    def replace(self, *, initial: Any = None, sigma: Any = None, box: Any = None) -> Self:
        """The same problem but for the given parts. An engine checks the start as it reads it."""
        twin = copy.copy(self)
        diffusion = self.diffusion if sigma is None else Diffusion(sigma)
        drift = self.drift if box is None else Drift(self.objective, finite_box(box))
        twin._set(drift, self.initial if initial is None else as_law(initial), diffusion)
        return twin

    def _set(self, drift: Drift, initial: Law, diffusion: Diffusion) -> None:
        given = {"objective": drift.objective, "initial": initial, "sigma": diffusion.given}
        vars(self).update(given, box=drift.box, drift=drift, diffusion=diffusion)

    @property
    def width(self) -> float:
        """hi - lo."""
        return self.box[1] - self.box[0]

    def __repr__(self) -> str:
        parts = f"initial={self.initial!r}, sigma={self.diffusion}, box={self.box}"
        return f"Problem({self.objective}, {parts})"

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
        if (at := furthest_outside(values, lo, hi, max(abs(lo), abs(hi)))) is not None:
            cell = at[:-1]
            raise ValueError(
                f"initial is {values[at]:g} at (x, y) = ({x[cell]:g}, {y[cell]:g}), outside "
                f"box=({lo:g}, {hi:g}). {self.initial.remedy}"
            )
        return values.clip(lo, hi)

    def _check_start(self) -> None:
        cells = self.cells()
        for law in self.initial.starts if isinstance(self.initial, Replicas) else [self.initial]:
            values, weights = law.atoms(*cells.labels, 16)
            means = (self.inside_box(values, *cells.labels) * weights).sum(axis=1)
        self.diffusion(0, torch.from_numpy(cells.unpack(means))[None])


def require_problem(problem: Any) -> Problem:
    """Refuse anything but a `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a Problem(objective, initial, sigma=..., box=...), "
            f"got {checks.brief(problem)}."
        )
    return problem
