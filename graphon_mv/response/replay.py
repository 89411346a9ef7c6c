"""A tape's steps again, on every cell, so that autograd can follow them.

The linearised equation is never written out. It is autograd's derivative of `Equation.at`, and
going back through the steps gives its adjoint: the derivative u of an observed value in the law
of each cell, as a row of coefficients.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.coefficient import Unreadable, as_time
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.nodal import nodes_on_box
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.kinks import just_inside
from graphon_mv.response.tape import Tape

#: The states that are kept on the way forward. With 32, up to 561 stretches of steps are each
#: computed at most twice before their turn comes, and up to 6,545 three times.
_CHECKPOINTS = 32


class Replay:
    """The steps of ``tape``, for the problem of ``classes``. State k is the one before step k.

    ``widths`` is a tensor to stand for those of the cells, if autograd is to follow them.
    """

    def __init__(self, classes: CellClasses, tape: Tape, widths: Tensor | None = None) -> None:
        field = classes.field if widths is None else _WithWidths(classes.field, widths)
        self.tape, self.problem, self.steps = tape, field.problem, len(tape.bases)
        self.classes = _EveryCell(field, tape.accuracy, merge=False)
        self.classes.kinks = classes.kinks
        # Copies, since a cached basis may have been made in inference mode.
        self._bases = copy.deepcopy([*tape.bases, tape.bases[-1]])
        self._equations = {
            basis: Equation(self.classes, basis, tape.accuracy) for basis in set(self._bases)
        }
        self._means: dict[tuple[Basis, Feature], Tensor] = {}
        self._constant: Tensor | None = None
        if (diffusion := self.problem.diffusion).constant is not None:
            self._constant = self._from_sigma(diffusion.given)

    def basis(self, k: int) -> Basis:
        """The basis of state k."""
        return self._bases[k]

    def mean_of(self, feature: Feature, state: Tensor, k: int) -> Tensor:
        """E φ(X) in each cell."""
        if (key := (self._bases[k], feature)) not in self._means:
            self._means[key] = self._equations[key[0]].transport.to_mean_of(feature)
        return state[:, :-2] @ self._means[key]

    def noise(self, t: float, state: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Nodes z in [-1, 1], and the weights with which each cell's sum over them is E σ²·f(Z)."""
        basis, gamma = self._bases[k], self.mean_of(IDENTITY, state, k)
        (z, weights), nodes = basis.rule(0), self._equations[basis].nodes
        if nodes and self.problem.diffusion.depends_on_entry:  # An atom on a wall feels no noise.
            state = nodes.split(state, nodes.values(t, gamma))[0]
        sigma = self.classes.sigma_at(t, nodes_on_box(self.classes, z), gamma)
        return z, state[:, :-2] @ (basis.at(z) * weights) * sigma**2

    def advance_with(self, field: MeanField, state: Tensor, k: int, steps: int) -> Tensor:
        """`advance`, if the cells had the widths of another ``field``."""
        own, self.classes.field = self.classes.field, field
        state, self.classes.field = self.advance(state, k, steps), own
        return state

    def advance(self, state: Tensor, k: int, steps: int = 1) -> Tensor:
        """From state k to the state some ``steps`` later, in one step."""
        ends = slice(k, k + steps + 1, steps)
        (start, end), (basis, following) = self.tape.times[ends], self._bases[ends]
        equation, diffusion = self._equations[basis], self.problem.diffusion
        now = self._point(equation, Schedule.within(start, end, 0), state)
        # The decay is exact for one fixed D. The rest of D, and so its gradient, is in the rate.
        exact = now.diffusion.detach() if now.diffusion.requires_grad else now.diffusion
        if diffusion.depends_on_time and not diffusion.depends_on_entry:
            exact = self._diffusion((start + end) / 2, now.moments[0].detach()).detach()

        def rest_of(point: Point) -> Tensor:
            return point.rate if point.diffusion is exact else equation.full_rate(point, exact)

        def rate(share: float, stage: Tensor) -> Tensor:
            return rest_of(self._point(equation, Schedule.within(start, end, share), stage))

        new = equation.step(now, exact, rest_of(now), rate, end - start)[0]
        if following is basis:
            return new
        return torch.nn.functional.pad(following.adopt(new[:, :-2], basis), (0, 2))

    def backwards(self, length: int) -> Iterator[tuple[int, Tensor]]:
        """k and state k for each multiple k of ``length``, from the last step down to 0.

        Only a fixed number of states is kept, and the others are computed again from those:
        binomial checkpointing.
        """

        def among(first: int, count: int, state: Tensor, free: int) -> Iterator[tuple[int, Tensor]]:
            while count > 1:
                # With f free checkpoints, and r passes over each step, C(f + r, r) states are seen.
                passes = next(r for r in range(count) if math.comb(free + r, r) >= count)
                left = max(count - math.comb(free - 1 + passes, passes), 1)
                later, middle = state, first + left * length
                with torch.no_grad():
                    for k in range(first, middle):
                        later = self.advance(later, k)
                yield from among(middle, count - left, later, free - 1)
                count = left
            yield first, state.clone().requires_grad_()

        return among(0, -(-self.steps // length), self.tape.start, _CHECKPOINTS)

    def _point(self, equation: Equation, t: float, state: Tensor) -> Point:
        if self.problem.diffusion.depends_on_entry:
            return equation.at(t, state, None)
        if self._constant is not None:
            return equation.at(t, state, self._constant)
        return equation.at(t, state, self._diffusion(t, state @ equation.transport.moments[:, 0]))

    def _diffusion(self, t: float, gamma: Tensor) -> Tensor:
        """`diffusion_at`, whose shortcuts through floats would lose the gradient."""
        diffusion = self.problem.diffusion
        if diffusion.depends_on_graphon:
            sigma = self.classes.sigma(t, inside(gamma.nan_to_num(), self.problem.box))
            return 2 * (sigma[:, None] / self.problem.width) ** 2
        unread: Any = Unreadable()
        return self._from_sigma(diffusion.sampled(as_time(t), unread))

    def _from_sigma(self, sigma: object) -> Tensor:
        return 2 * (parameters.as_tensor(sigma).reshape(1, 1) / self.problem.width) ** 2


def inside(gamma: Tensor, box: tuple[float, float]) -> Tensor:
    """Γ within the box. A clamp alone would drop the gradient where rounding is past a wall."""
    plain = gamma.detach()
    clamped = plain.clamp(*box)
    return gamma if torch.equal(plain, clamped) else clamped + (gamma - plain)


class _EveryCell(CellClasses):
    """The mean field, with derivatives that hold on the walls too."""

    def partials(self, moments: Tensor) -> Tensor:
        if (gamma := inside(first := moments[0], self.problem.box)) is not first:
            moments = torch.cat([gamma[None], moments[1:]])
        return self.field.partials(moments)

    def added_drift(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        return super().added_drift(t, *self._off_walls(x, gamma))

    def sigma_at(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        return super().sigma_at(t, *self._off_walls(x, gamma))

    def _off_walls(self, x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        """On a wall, the derivative in c of √(c·x) would come out as 0/0."""
        return just_inside(x, self.problem.box, 1), inside(gamma, self.problem.box)


class _WithWidths(MeanField):
    """A field whose objective integrates with a given tensor of widths."""

    def __init__(self, field: MeanField, widths: Tensor) -> None:
        super().__init__(field.problem, field.cells, start=field.start, probe=False)
        self._widths = widths
