"""A user's drift b and a D that depends on Z, which act on a density through their nodal values.

    d/dt E ψ(Z) = E[b·ψ′ + D·ψ″] + (D·p·ψ′)(-1) - (D·p·ψ′)(1)

Where D vanishes at a wall, the law may have an atom there. It feels the drift only if that points
inward; otherwise the wall holds it, and the local time grows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from graphon_mv.coefficient import Coefficient, Reads
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.legendre import Basis, padded
from graphon_mv.limit.fokker_planck.transport import slopes_of_tests

#: D vanishes at a wall if it is below this share of its largest value: the square of rounding.
_VANISHES = 1e-14
#: A drift that is slower than this leaves an atom where it is.
_ROUNDING = 1e-12
#: How many values of a function are remembered: those at a step's start and its four stages.
_REMEMBERED = 5
#: A function's values at the nodes, and for σ its `NodalValues.holds`.
_Reading: TypeAlias = tuple[Tensor, Tensor | None]


class NodalValues(NamedTuple):
    """The coefficients at `Nodes.x`, on the box [-1, 1], in shape (classes, nodes)."""

    drift: Tensor | None
    diffusion: Tensor | None
    #: At each of the two walls, whether it can hold an atom. None if no wall can.
    holds: Tensor | None


class Nodes:
    """The nodes for one ``basis``: Gauss's, then the ends of the elements, the walls last."""

    def __init__(self, classes: CellClasses, basis: Basis, accuracy: float) -> None:
        self._classes, self._radius = classes, classes.problem.width / 2
        # A smooth function is read at fewer points. A finer run has more, which shows their error.
        # Nine gave `Kinks` six digits, so a sharp density alone is no reason for many more.
        few = chebyshev.chebpts2(9 + int(min(basis.modes / 6, -1.5 * math.log(accuracy))))
        are_smooth = classes.kinks.smooth.issuperset(classes.problem.coefficients)
        #: Gauss's nodes and weights.
        self.rule = z, weights = basis.rule(0, len(few) if are_smooth else math.inf)
        ends, jumps = basis.slope_jumps()
        points = torch.cat([z, ends])
        self.x = nodes_on_box(classes, points)
        known, wanted = (chebyshev.chebvander(at, len(few) - 1).T for at in (few, points.numpy()))
        spread = np.linalg.solve(known, wanted)
        spread[:, -2:] = np.eye(len(few))[:, [0, -1]]  # A zero on a wall stays one.
        self._few = nodes_on_box(classes, torch.from_numpy(few)), torch.from_numpy(spread)
        #: From a row of a state to the density at the nodes.
        self._to_nodes = padded(basis.at(points))
        self._slopes = padded(weights[:, None] * slopes_of_tests(basis, z), len(ends))
        bends = torch.column_stack([basis.slopes_at(z, 2).T, 0 * z, 2 + 0 * z])
        self._bends = torch.cat([weights[:, None] * bends, padded(jumps).T])

        walls, forces = ends[-2:], torch.eye(len(classes.field.features), dtype=torch.float64)
        #: From the partials to the gradient's drift at the two walls.
        self._to_walls = classes.field.drift(forces, self.x[-2:]).expand(-1, 2) / self._radius
        #: The least and the most velocity that the two walls allow.
        self._allowed = walls.new_tensor([[0, -math.inf], [math.inf, 0]]).unbind()
        #: The rows of an atom on each wall; their rates for a drift of 1; and for a wall's push.
        self.atoms = padded(basis.at_walls).T
        self._pushes = padded(basis.slopes_at(walls)).T
        self._moves = slopes_of_tests(basis, walls)
        # A smooth density has no tail, so the last coefficients tell the atoms' masses.
        total = sum(basis.counts)
        tail = basis.to_legendre[:, [basis.counts[0] - 1, total - 1 - (len(basis.counts) == 1)]]
        self.to_atoms = padded(tail @ torch.linalg.inv(basis.at_walls.T @ tail))
        self._reads: Mapping[Coefficient, Reads] = {}
        self._remembered: dict[Coefficient, dict[object, _Reading]] = {}

    def assume(self, reads: Mapping[Coefficient, Reads]) -> None:
        """Until told again, call a function anew only if an argument that it ``reads`` is new."""
        self._reads, self._remembered = reads, {function: {} for function in reads}

    def values(self, t: float, gamma: Tensor) -> NodalValues:
        """The coefficients at one time."""
        problem, drift, diffusion, holds = self._classes.problem, None, None, None
        if function := problem.drift.function:
            drift, _ = self._recall(function, t, gamma)
        if function := problem.diffusion.function:
            diffusion, holds = self._recall(function, t, gamma)
        return NodalValues(drift, diffusion, holds)

    def cost(self) -> float:
        """The rough seconds that `values` takes."""
        classes = self._classes
        return sum(
            classes.cost_of(each, len(self._few[0] if each in classes.kinks.smooth else self.x))
            for each in classes.problem.coefficients
        )

    def law(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The points at which the drift is read, and the signed mass of each."""
        masses, (few, spread) = state @ self._to_nodes * self._slopes[:, -2], self._few
        is_smooth = self._classes.field.drift.function in self._classes.kinks.smooth
        return (few, masses @ spread.T) if is_smooth else (self.x, masses)

    def split(self, rows: Tensor, values: NodalValues) -> tuple[Tensor, Tensor | None]:
        """The rows of a state without their atoms, and the atoms' masses."""
        if values.holds is None:
            return rows, None
        masses = (rows @ self.to_atoms) * values.holds
        return rows - masses @ self.atoms, masses

    def rate(
        self, inner: Tensor, masses: Tensor | None, values: NodalValues, partials: Tensor
    ) -> Tensor:
        """What the user's coefficients do to `split` rows, and the whole drift to the atoms.

        Coefficients with a further first axis give a rate for each.
        """
        density = inner @ self._to_nodes
        terms = [(density * coefficient) @ tests for coefficient, tests in self._terms(values)]
        if masses is not None:
            terms += [(masses * speed) @ tests for speed, tests in self._of_atoms(values, partials)]
        return sum(terms[1:], terms[0])

    def matrices(self, gradient: Tensor | None, values: NodalValues, partials: Tensor) -> Tensor:
        """The matrices of the whole rate, from those by which a ``gradient`` moves a density."""
        matrices = self._to_nodes @ _weighted_sum(self._terms(values))
        if gradient is not None:
            matrices += gradient
        if values.holds is None:
            return matrices
        instead = _weighted_sum(self._of_atoms(values, partials)) - self.atoms @ matrices
        return matrices.baddbmm_(self.to_atoms * values.holds[:, None], instead)

    def pushes(self, state: Tensor, values: NodalValues, partials: Tensor) -> Tensor:
        """The rates of the two local times, for a D that depends on Z."""
        assert values.diffusion is not None
        inner, masses = self.split(state, values)
        rates = (inner @ self._to_nodes * values.diffusion)[:, -2:]
        if masses is None:
            return rates
        return rates + masses * self._at_walls(values, partials)[1].abs()

    def rests(self, values: NodalValues, partials: Tensor) -> Tensor:
        """At each wall, whether an atom would stay there, in shape (classes, 2)."""
        drift, push = self._at_walls(values, partials)
        is_still = (drift + push).abs() < _ROUNDING
        return is_still & (False if values.holds is None else values.holds)

    def _recall(self, function: Coefficient, t: float, gamma: Tensor) -> _Reading:
        if (reads := self._reads.get(function)) is None:
            return self._read(function, t, gamma)
        known = self._remembered[function]
        key = reads.time and t, reads.graphon and gamma.numpy().tobytes()
        if key not in known:
            if len(known) == _REMEMBERED:
                del known[next(iter(known))]
            known[key] = self._read(function, t, gamma)
        return known[key]

    def _read(self, function: Coefficient, t: float, gamma: Tensor) -> _Reading:
        classes, (few, spread) = self._classes, self._few
        x = few if function in classes.kinks.smooth else self.x
        if is_drift := function is classes.problem.drift.function:
            values = classes.added_drift(t, x, gamma) / self._radius
        else:
            values = classes.sigma_at(t, x, gamma).square() / (2 * self._radius**2)
        values = values @ spread if x is few else values
        if is_drift or not (holds := vanishes_at_walls(values)).any():
            return values, None
        return values, holds

    def _terms(self, values: NodalValues) -> list[tuple[Tensor, Tensor]]:
        """Each coefficient, with the matrix from it times the density to a rate."""
        pairs = (values.drift, self._slopes), (values.diffusion, self._bends)
        return [(coefficient, tests) for coefficient, tests in pairs if coefficient is not None]

    def _of_atoms(self, values: NodalValues, partials: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The same for the masses of the atoms."""
        drift, push = self._at_walls(values, partials)
        return [(drift, self._moves), (push, self._pushes)]

    def _at_walls(self, values: NodalValues, partials: Tensor) -> tuple[Tensor, Tensor]:
        """The whole drift at the two walls, and the push that cancels its outward part."""
        drift = partials.T @ self._to_walls
        if values.drift is not None:
            drift = drift + values.drift[..., -2:]
        return drift, drift.clamp(*self._allowed) - drift


def _weighted_sum(terms: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Σ diag(weights)·matrix in each class. It is large, so it is allocated only once."""
    (weights, matrix), *others = terms
    total = weights[:, :, None] * matrix
    for weights, matrix in others:
        total.addcmul_(weights[:, :, None], matrix)
    return total


def nodes_on_box(classes: CellClasses, z: Tensor) -> Tensor:
    """The entries x at points z of [-1, 1], with the walls exact."""
    lo, hi = classes.problem.box
    return (lo * (1 - z) / 2 + hi * (1 + z) / 2).clamp_(lo, hi)


def vanishes_at_walls(diffusion: Tensor) -> Tensor:
    """Whether D is 0 at each wall, from rows of its values that end with those two."""
    return diffusion[:, -2:] <= _VANISHES * diffusion.amax(dim=1, keepdim=True)
