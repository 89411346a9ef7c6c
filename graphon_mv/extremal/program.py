"""The nonlinear program of an extremal problem, in units in which its terms are of size 1."""

import copy

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.extremal.block_model import BlockModel
from graphon_mv.extremal.constraints import Constraint
from graphon_mv.extremal.gradients import Evaluator
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.objectives.arguments import as_tensors
from graphon_mv.objectives.evaluation import Entries
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.objective import Objective

#: The least unit of a constraint, as a share of its range. Rounding then still meets it.
_FINEST = 1e-4


class Program:
    """Minimise f subject to lo ≤ g ≤ hi, over block models with values in the box.

    Attributes
    ----------
    units : array
        What f and each g are divided by: their range over random models, or a smaller bound.
    is_exact : array of bool
        The constraints that forbid a motif. They get no tolerance: a density of 10⁻¹⁶ of 4-cycles
        would allow 10⁻⁴ of edges.
    is_steep : bool
        Whether a slope is infinite on a wall, as the entropy's is.
    has_equal_blocks : bool
        Whether a `functional` ties the widths.
    """

    def __init__(
        self, objective: Objective, constraints: list[Constraint], box: tuple[float, float]
    ) -> None:
        self.terms = [objective, *(constraint.objective for constraint in constraints)]
        self.box, self.evaluator = box, Evaluator(box)
        self.parts = parts = [part for term in self.terms for part in term.walk()]
        self.has_equal_blocks = any(isinstance(part, Functional) for part in parts)
        for feature in {feature for term in self.terms for feature in term.features}:
            feature.check_box(*box, with_slope=False)
        walls = torch.tensor(box, dtype=torch.float64)
        slopes = [f.slope(walls) for part in parts for f in part.features]
        self.is_steep = any(bool(slope.isinf().any()) for slope in slopes)
        self._bounds = np.array([[c.lo for c in constraints], [c.hi for c in constraints]])
        self.units, (self.lo, self.hi) = np.ones(len(self.terms)), self._bounds
        self.is_exact = np.array([c.forbids() for c in constraints], bool) & (box[0] >= 0)
        self._is_relaxed = False

    def choose_units(self, models: list[BlockModel]) -> None:
        """Measure the terms on ``models``, so that multiplying one by a number changes nothing."""
        values = np.array([self(model.packed(), model.size)[0] for model in models])
        for k, (term, seen) in enumerate(zip(self.terms, values.T, strict=True)):
            if not np.isfinite(seen).any():
                raise UndefinedError(
                    f"{term} is not finite on graphons in box={self.box}.",
                    "Choose a box on which it is defined.",
                )
            low, high = np.quantile(seen[np.isfinite(seen)], [0.1, 0.9])
            self.units[k] = max(high - low, _FINEST * abs(high)) or 1
        sizes = np.where(self._bounds == 0, np.inf, np.abs(self._bounds)).min(0)
        self.units[1:] = sizes.clip(_FINEST * self.units[1:], self.units[1:])
        self.lo, self.hi = self._bounds / self.units[1:]

    def relaxed(self) -> "Program":
        """The program that has no constraints, and minimises the distance from meeting these."""
        twin = copy.copy(self)
        twin._is_relaxed, twin.lo, twin.hi = True, np.empty(0), np.empty(0)
        twin.is_exact = np.empty(0, bool)
        return twin

    def __call__(self, x: Array, size: int) -> tuple[Array, Array]:
        """f and each g at a packed model, and their gradients as rows."""
        lo, hi = self.box
        if is_rescaled := self.box != (0, 1):
            x = np.append(self.in_box(x[:-size]), x[-size:])
        rows = np.array([self.evaluator(term, x, size) for term in self.terms])
        rows /= self.units[:, None]
        values, gradients = rows[:, -1], rows[:, :-1]
        if is_rescaled:
            gradients[:, :-size] *= hi - lo
        if not self._is_relaxed:
            return values, gradients
        gaps = values[1:] - values[1:].clip(*self._bounds / self.units[1:])
        # The distance is in the caller's units.
        weights = (self.units[1:] / self.units[1:].max(initial=0)) ** 2
        distance = np.sqrt(weights @ gaps**2 + 1e-16)  # Its square would be too flat to steer by.
        return distance[None], (weights * gaps @ gradients[1:] / distance)[None]

    def exact_values(self, model: BlockModel) -> Array:
        """f and each g in their own units, by the objectives themselves."""
        graphon = StepGraphon(self.in_box(model.values), model.widths)
        matrix, widths = as_tensors(graphon)
        entries = Entries({IDENTITY: matrix})
        return np.array([term.value_at(entries, widths).item() for term in self.terms])

    def in_box(self, shares: Array) -> Array:
        """A model's values in the objective's own units. 0 and 1 give the walls exactly."""
        return self.box[0] * (1 - shares) + self.box[1] * shares

    def gaps(self, values: Array) -> Array:
        """How far each g is above its bounds, or below if negative, given f and each g."""
        return values[1:] - values[1:].clip(self.lo, self.hi)
