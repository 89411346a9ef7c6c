"""The mean field linearised at a state: how the forces DₖF answer a small change of the moments."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.problem import Problem

#: The step of the central difference, as a share of the box's width. It errs by the square of
#: this, and stays well above the rounding of a user's function that computes in float32.
_NUDGE = 1e-4
#: Near the cube root of float64's rounding, where the two errors balance.
_EXACT_NUDGE = 3e-6


class Linearisation:
    """δM ↦ δDₖF at ``moments`` of shape (features, cells), for ``partials`` that give DₖF(M).

    An ``exact`` one is taken at the very state, by a much shorter difference. A stiff penalty
    needs that, and ``partials`` must then accept a Γ that is just outside the box. A ``nudge``
    sets the difference's step.
    """

    def __init__(
        self,
        problem: Problem,
        partials: Callable[[Tensor], Tensor],
        moments: Tensor,
        *,
        exact: bool = False,
        nudge: float | None = None,
    ) -> None:
        self._drift, self._partials = problem.drift, partials
        lo, hi = problem.box
        self._nudge = nudge or (_EXACT_NUDGE if exact else _NUDGE) * problem.width
        self._moments = moments.clone()
        if not exact:
            self._moments[0].clamp_(lo + self._nudge, hi - self._nudge)

    def __call__(self, change: Tensor) -> Tensor:
        """F″(M)·``change``, in the shape of the moments."""
        step = self._nudge / change.abs().max().clamp(min=1e-300)
        ahead, behind = (self._partials(self._moments + s * change) for s in (step, -step))
        return (ahead - behind) / (2 * step)

    def stiffness(self, values: Tensor, direction: Tensor, iterations: int) -> tuple[float, Tensor]:
        """How fast the drift answers, through the mean field, a move of the entries.

        It is the spectral radius, by power iteration from ``direction``, which a later call can
        go on from. ``values``, of shape (cells, k), are typical entries of each cell.
        """
        rate, slopes = 0.0, [feature.slope(values) for feature in self._drift.entrywise]
        for _ in range(iterations):
            change = torch.stack(
                [moved.mean(-1) for moved in (direction, *(s * direction for s in slopes))]
            )
            answer = self._drift(self(change), values)
            rate = float((answer.square().mean() / direction.square().mean()).sqrt())
            if not 0 < rate < math.inf:
                return 0.0, direction
            direction = answer / rate
        return rate, direction
