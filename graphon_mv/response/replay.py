"""A tape's steps again, on every cell, so that derivatives can go back through them.

That gives the adjoint: the derivative u of an observed value in the law of each cell, as a row of
coefficients. For any equation it is autograd's derivative of `Equation.step`, and for the plainest
a compiled loop gives the same numbers sooner.
"""

import copy
import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.coefficient import Unreadable, as_time
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.legendre import Basis, padded
from graphon_mv.limit.fokker_planck.nodal import nodes_on_box
from graphon_mv.limit.fokker_planck.step_loop import LONGEST_ROW
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.kinks import just_inside
from graphon_mv.response.compiled_legs import CompiledLeg, CompiledSteps
from graphon_mv.response.legs import FollowedLeg, Leg
from graphon_mv.response.tape import Tape

#: The states that are kept on the way forward. With 32, up to 561 stretches of steps are each
#: computed at most twice before their turn comes, and up to 6,545 three times.
_CHECKPOINTS = 32
#: A *stretch* is kept whole for the way back. It has at most this many steps, and numbers: 160 MB.
_LONGEST, _MOST_NUMBERS = 128, 2 * 10**7
#: Rows go through a leg in groups of about this many numbers, which stay in the cache.
_GROUP_NUMBERS = 2**17
#: A basis that the engine has kept may have been made in inference mode, but its copy is not.
_for_autograd = lru_cache(maxsize=32)(copy.deepcopy)


class Piece(NamedTuple):
    """A `Leg` from state ``first`` to state ``last``, each of them in its own basis."""

    first: int
    last: int
    start: Tensor
    end: Tensor
    pull_back: Callable[[Tensor, Sequence[Tensor]], list[Tensor]]


class Replay:
    """The steps of ``tape``, for the problem of ``classes``. State k is the one before step k.

    ``widths`` is a tensor to stand for those of the cells, if autograd is to follow them.
    """

    def __init__(self, classes: CellClasses, tape: Tape, widths: Tensor | None = None) -> None:
        field = classes.field if widths is None else _WithWidths(classes.field, widths)
        self.tape, self.problem, self.steps = tape, field.problem, len(tape.bases)
        self.classes = _EveryCell(field, tape.accuracy, merge=False)
        self.classes.kinks = classes.kinks
        self._bases = list(map(_for_autograd, [*tape.bases, tape.bases[-1]]))
        self._equations = {
            basis: Equation(self.classes, basis, tape.accuracy) for basis in set(self._bases)
        }
        self._means: dict[tuple[Basis, Feature], Tensor] = {}
        self._constant: Tensor | None = None
        if (diffusion := self.problem.diffusion).constant is not None:
            self._constant = self._from_sigma(diffusion.given)
        self._nodes: dict[Basis, tuple[Tensor, Tensor, Tensor]] = {}
        size = max(len(equation.decay) for equation in self._equations.values())
        is_plain = not (self.problem.coefficients or diffusion.depends_on_graphon)
        is_fixed = not any(
            each.transport.moments.requires_grad for each in self._equations.values()
        )
        self._compiled: CompiledSteps | None = None
        if is_plain and is_fixed and size <= LONGEST_ROW:
            compiled = CompiledSteps(self.classes, self.steps, size)
            self._compiled = compiled if compiled.is_compiled() else None
        copies = 2 if self._compiled else 20  # Of a state, for each step.
        self._length = min(max(_MOST_NUMBERS // (copies * len(tape.start) * size), 1), _LONGEST)

    def basis(self, k: int) -> Basis:
        """The basis of state k."""
        return self._bases[k]

    def to_mean_of(self, feature: Feature, k: int) -> Tensor:
        """From a row of state k to E φ(X)."""
        if (key := (self._bases[k], feature)) not in self._means:
            column = self._equations[key[0]].transport.to_mean_of(feature)
            self._means[key] = torch.nn.functional.pad(column, (0, 2))
        return self._means[key]

    def noise(self, t: float, state: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The matrix from u to ∂u/∂x at some nodes, and their weights in each cell's E σ²·f(X)."""
        basis, gamma = self._bases[k], state @ self.to_mean_of(IDENTITY, k)
        if basis not in self._nodes:
            z, to_masses = basis.to_masses(0)
            slopes = padded(basis.slopes_at(z) * (2 / self.problem.width))
            self._nodes[basis] = nodes_on_box(self.classes, z), slopes, padded(to_masses)
        (x, slopes, to_masses), nodes = self._nodes[basis], self._equations[basis].nodes
        if nodes and self.problem.diffusion.depends_on_entry:  # An atom on a wall feels no noise.
            state = nodes.split(state, nodes.values(t, gamma))[0]
        return slopes, (state @ to_masses).mul_(self.classes.sigma_at(t, x, gamma) ** 2)

    def advance_with(self, field: MeanField, state: Tensor, k: int, steps: int) -> Tensor:
        """From state k to the state some ``steps`` later in one step, on another ``field``."""
        own, self.classes.field = self.classes.field, field
        state, self.classes.field = self._advance(state, k, steps), own
        return self._adopted(state, k, k + steps)

    def backwards(self, stops: Iterable[int]) -> Iterator[Piece]:
        """The whole tape from its end down to 0, in pieces that cross none of ``stops``.

        Only a fixed number of states is kept, and the others are computed again from those:
        binomial checkpointing.
        """
        length = self._length
        changes = (k + 1 for k, (a, b) in enumerate(pairwise(self._bases)) if a is not b)
        cuts = sorted({*stops, *changes, *range(0, self.steps, length), self.steps})

        def pieces(first: int, last: int, state: Tensor) -> Iterator[Piece]:
            for a, b in pairwise(cuts[bisect_left(cuts, first) : bisect_right(cuts, last)]):
                leg = self._leg(state, a, b)
                state = self._adopted(leg.end.detach(), a, b)
                yield Piece(a, b, leg.start.detach(), state, partial(self._pull_back, leg, a, b))

        def among(first: int, count: int, state: Tensor, free: int) -> Iterator[Piece]:
            while count > 1:
                # With f free checkpoints, and r passes over each step, C(f + r, r) states are seen.
                passes = next(r for r in range(count) if math.comb(free + r, r) >= count)
                left = max(count - math.comb(free - 1 + passes, passes), 1)
                middle = first + left * length
                with torch.no_grad():
                    later = deque(pieces(first, middle, state), maxlen=1).pop().end
                yield from among(middle, count - left, later, free - 1)
                count = left
            stretch = list(pieces(first, first + length, state))
            while stretch:
                yield stretch.pop()

        return among(0, -(-self.steps // length), self.tape.start, _CHECKPOINTS)

    def _leg(self, state: Tensor, first: int, last: int) -> Leg:
        times = self.tape.times[first : last + 1]
        if self._compiled:
            equation = self._equations[self._bases[first]]
            return CompiledLeg(self._compiled, equation, state, np.diff(times), self._stages(times))
        start = state = state.clone().requires_grad_(torch.is_grad_enabled())
        for k in range(first, last):
            state = self._advance(state, k)
        return FollowedLeg(start, state)

    def _pull_back(
        self, leg: Leg, first: int, last: int, u: Tensor, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        groups = self._adopted(u, last, first).split(max(_GROUP_NUMBERS // leg.end.numel(), 1))
        found = [leg.pull_back(group, inputs) for group in groups]
        return found[0] if len(found) == 1 else list(map(torch.cat, zip(*found, strict=True)))

    def _adopted(self, rows: Tensor, old: int, new: int) -> Tensor:
        """From the basis of one state to that of another. The way back is its transpose."""
        basis, following = self._bases[old], self._bases[new]
        return rows if following is basis else (following.from_basis(basis).T @ rows.mT).mT

    def _stages(self, times: list[float]) -> Tensor:
        """The D of each stage of each step, if it does not read Γ."""
        if self._constant is not None:
            return self._constant.expand(len(times) - 1, 4)
        at = [Schedule.within(*ends, share) for ends in pairwise(times) for share in (0, 0.5, 1)]
        return torch.cat(list(map(self._scheduled, at))).view(-1, 3)[:, [0, 1, 1, 2]]

    def _advance(self, state: Tensor, k: int, steps: int = 1) -> Tensor:
        start, end = self.tape.times[k], self.tape.times[k + steps]
        equation, diffusion = self._equations[self._bases[k]], self.problem.diffusion
        now = self._point(equation, Schedule.within(start, end, 0), state)
        # The decay is exact for one fixed D. The rest of D, and so its gradient, is in the rate.
        exact = now.diffusion.detach() if now.diffusion.requires_grad else now.diffusion
        if diffusion.depends_on_time and not diffusion.depends_on_entry:
            exact = self._diffusion((start + end) / 2, now.moments[0].detach()).detach()

        def rest_of(point: Point) -> Tensor:
            return point.rate if point.diffusion is exact else equation.full_rate(point, exact)

        def rate(share: float, stage: Tensor) -> Tensor:
            return rest_of(self._point(equation, Schedule.within(start, end, share), stage))

        return equation.step(now, exact, rest_of(now), rate, end - start)[0]

    def _point(self, equation: Equation, t: float, state: Tensor) -> Point:
        if self.problem.diffusion.depends_on_entry:
            return equation.at(t, state, None)
        if self._constant is not None:
            return equation.at(t, state, self._constant)
        return equation.at(t, state, self._diffusion(t, state @ equation.transport.moments[:, 0]))

    def _diffusion(self, t: float, gamma: Tensor) -> Tensor:
        """`diffusion_at`, whose shortcuts through floats would lose the gradient."""
        if not self.problem.diffusion.depends_on_graphon:
            return self._scheduled(t)
        sigma = self.classes.sigma(t, inside(gamma.nan_to_num(), self.problem.box))
        return 2 * (sigma[:, None] / self.problem.width) ** 2

    def _scheduled(self, t: float) -> Tensor:
        return self._from_sigma(self.problem.diffusion.sampled(as_time(t), Unreadable()))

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
