"""The model, validated once for every engine."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from graphon_mv import checks
from graphon_mv.box import finite_box, furthest_outside
from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.dynamics import Diffusion, Drift
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.functions import function_name
from graphon_mv.graphons.laws import Law, Replicas
from graphon_mv.graphons.starts import as_law
from graphon_mv.graphons.step import block_widths
from graphon_mv.objectives.objective import Objective
from graphon_mv.tensors import plain_torch

#: Cells a side for a start that has no blocks of its own.
DEFAULT_RESOLUTION = 32


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Problem:
    """The model dX = (-DR(Γ) + b) dt + σ dB + dL⁻ - dL⁺ (Itô) on a box, with Γ = E[X | x, y].

    Parameters
    ----------
    objective : Objective or None
        R, such as ``triangle() - edge()``.
    initial
        A graphon in any form, a law (`Bernoulli`, `Quantile`), or an earlier result, which
        goes on from its last law or matrix with the clock back at 0.
    sigma : float or callable
        σ ≥ 0, or ``sigma(t, gamma)`` of a scalar tensor and a square one, which gives a number
        or a symmetric matrix. It may depend on averages of ``gamma``, such as its degrees.
        ``sigma(t, x, gamma)``, with the arguments of ``drift``, depends on the entry too.
    box : (float, float)
        The walls ``(lo, hi)``.
    drift : callable, optional
        b, as ``drift(t, x, gamma)``. It acts entry by entry on ``x``, the value of X, of shape
        (..., m, m), and reads the graphon ``gamma``, of shape (m, m), only through averages.
        The finite system passes its matrix for both.

    Notes
    -----
    A tensor that requires grad is kept, not copied. Every call reads its present value, and
    `differentiable_limit` gives its gradient.

    Examples
    --------
    >>> def closure(t, x, gamma):
    ...     return 2 * (1 - x) * (gamma @ gamma) / len(gamma) - 0.6 * x
    >>> def wright_fisher(t, x, gamma):
    ...     return 0.5 * (x * (1 - x)).sqrt()
    >>> Problem(None, 0.4, drift=closure, sigma=wright_fisher, box=(0, 1))
    """

    objective: Objective | None
    initial: Law
    sigma: float | torch.Tensor | Callable[..., Any]
    box: tuple[float, float]
    drift: Drift = field(init=False)
    diffusion: Diffusion = field(init=False)

    @plain_torch()
    def __init__(
        self, objective: Objective | None, initial: Any, *, sigma: Any, box: Any, drift: Any = None
    ) -> None:
        box = finite_box(box)
        self._set(Drift(objective, box, drift), as_law(initial), Diffusion(sigma, box))
        self._check_start()

    def replace(self, *, initial: Any = None, sigma: Any = None, box: Any = None) -> Self:
        """The same problem but for the given parts. An engine checks the start as it reads it."""
        twin, drift, diffusion = copy.copy(self), self.drift, self.diffusion
        if box is not None:
            drift = Drift(self.objective, finite_box(box), drift.given)
        if sigma is not None or (box is not None and diffusion.depends_on_entry):
            diffusion = Diffusion(self.sigma if sigma is None else sigma, drift.box)
        twin._set(drift, self.initial if initial is None else as_law(initial), diffusion)
        return twin

    def _set(self, drift: Drift, initial: Law, diffusion: Diffusion) -> None:
        given = {"objective": drift.objective, "initial": initial, "sigma": diffusion.given}
        vars(self).update(given, box=drift.box, drift=drift, diffusion=diffusion)

    @property
    def width(self) -> float:
        """hi - lo."""
        return self.box[1] - self.box[0]

    @property
    def observed(self) -> dict[str, Objective]:
        """What every result records: the objective, if there is one."""
        return {} if self.objective is None else {"objective": self.objective}

    @property
    def coefficients(self) -> list[Coefficient]:
        """The user's functions of (t, x, gamma)."""
        return [each for each in (self.drift.function, self.diffusion.function) if each]

    def require_gradient(self, user: str) -> None:
        """Refuse, in the name of ``user``, a drift with no potential or a σ that reads X."""
        if self.coefficients:
            raise ValueError(
                f"{user} needs the drift of an objective and additive noise, but this problem has "
                f"{self.coefficients[0].name}(t, x, gamma). Use solve_limit at a late time."
            )

    def __repr__(self) -> str:
        parts = f"initial={self.initial!r}, sigma={self.diffusion}, box={self.box}"
        if not self.drift.is_gradient:
            parts += f", drift={function_name(self.drift.given)}"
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
        gamma = torch.from_numpy(cells.unpack(means))
        for coefficient in self.coefficients:
            coefficient.check_across_box(gamma)
        self.diffusion(0, gamma[None])


def require_problem(problem: Any) -> Problem:
    """Refuse anything but a `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a Problem(objective, initial, sigma=..., box=...), "
            f"got {checks.brief(problem)}."
        )
    return problem
