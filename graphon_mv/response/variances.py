"""The central limit theorem's variances, from one pass back through a tape.

With u the derivative of F at the time T in the law of a cell,

    V  = 2∬ [Var u(0, X₀) + ∫₀ᵀ E σ²·(∂u/∂x)² dt] dx dy,
    V′ = the variance over x of the derivative of F in the weight of the label x.

Every observable at every saved time is one *row*, and all rows go back together.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import are_equal, equal_refinement
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.quadrature import start_atoms
from graphon_mv.limit.fokker_planck.legendre import gauss_rule
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.objective import Objective
from graphon_mv.response.replay import Piece, Replay, inside
from graphon_mv.response.start import at_atoms
from graphon_mv.response.tape import Tape


@torch.enable_grad()
def variances(
    classes: CellClasses,
    times: Array,
    observed: Sequence[Objective],
    has_weights: bool,
    vertices: int,
    tape: Tape,
) -> Array:
    """V and V′, in shape (2, observable, time). V′ is NaN if ``vertices`` is 0.

    A user's function of the matrix knows no weights. So unless ``has_weights``, it gets about that
    many vertices, with one more and then one fewer of each label in turn.
    """
    cells = classes.cells
    widths = torch.tensor(cells.widths, requires_grad=True) if has_weights and vertices else None
    replay = Replay(classes, tape.graded(times).split(2), widths)
    neighbours = [] if has_weights or not vertices else _neighbours(classes.field, vertices)
    rows = _Rows(replay, observed, widths, neighbours)
    pieces = replay.backwards(range(replay.steps))
    for late, early in zip(pieces, pieces, strict=True):
        start, _, end = three = replay.tape.times[early.first : late.last + 1]
        if end in times:
            rows.join(late.end, late.last)
        weights, within = _quadrature(three, rows.horizons), partial(Schedule.within, start, end)
        rows.reweigh(early.start, early.first)
        rows.integrate(weights[2], within(1), late.end, late.last)
        rows.pull_back(late)
        rows.integrate(weights[1], within(0.5), late.start, late.first)
        rows.pull_back(early)
        rows.integrate(weights[0], within(0), early.start, early.first)
    if not times[0]:
        rows.join(replay.tape.start, 0)

    shares = torch.tensor(cells.widths)
    by_label = (rows.slopes - (rows.slopes @ shares)[:, None]).square() @ shares
    by_entry = rows.noise + _from_start(classes.field, replay, rows.u)
    both = torch.stack([by_entry, by_label if vertices else by_label * torch.nan])
    return both.view(2, len(times), -1).flip(1).mT.numpy()


class _Rows:
    """The rows whose time has been reached, latest first, and what each has gathered so far."""

    def __init__(
        self,
        replay: Replay,
        observed: Sequence[Objective],
        widths: Tensor | None,
        neighbours: Sequence[tuple[MeanField, float]],
    ) -> None:
        self._replay, self._observed, self._neighbours = replay, observed, neighbours
        self._cells, self._widths = replay.classes.cells, widths
        self._inputs = [] if widths is None else [widths]
        self._per_entry = torch.from_numpy(2 / self._cells.areas)
        #: T; the part of V from the noise; and the derivatives in the weights of the labels.
        self.horizons = self.noise = torch.zeros(0, dtype=torch.float64)
        self.slopes = self.noise.view(0, self._cells.size)
        self.u = self.noise

    def join(self, state: Tensor, k: int) -> None:
        """Begin the rows of the time of state k."""
        state, time = state.detach().requires_grad_(), self._replay.tape.times[k]
        for objective in self._observed:
            means = {f: state @ self._replay.to_mean_of(f, k) for f in objective.features}
            if IDENTITY in means:
                means[IDENTITY] = inside(means[IDENTITY], self._replay.problem.box)
            kernels = {feature: mean[self._cells.index] for feature, mean in means.items()}
            widths = _widths_of(self._cells) if self._widths is None else self._widths
            value = objective.value_at(kernels, widths) + 0 * state[0, 0]
            u, *slopes = torch.autograd.grad(value, [state, *self._inputs], materialize_grads=True)
            if not u.isfinite().all():
                raise UndefinedError(
                    f"{objective} has no finite derivative at t = {time:g}.",
                    "Observe another time.",
                )
            if self._widths is None:
                slopes = [self._differences(partial(_value, objective, kernels))]
            self.u = torch.cat([self.u, u[None]])
            self.slopes = torch.cat([self.slopes, slopes[0][None]])
            self.horizons = torch.cat([self.horizons, u.new_full((1,), time)])
            self.noise = torch.cat([self.noise, u.new_zeros(1)])

    def pull_back(self, piece: Piece) -> None:
        """Take u through a piece of the tape."""
        self.u, *slopes = piece.pull_back(self.u, self._inputs)
        self.slopes = self.slopes + sum(slopes)

    @torch.no_grad()
    def integrate(self, weights: Tensor, t: float, state: Tensor, k: int) -> None:
        """Add one time's share of the integral of E σ²·(∂u/∂x)²."""
        slopes, masses = self._replay.noise(t, state, k)
        squares = (self.u @ slopes).square_().flatten(1)
        self.noise += weights * (squares @ masses.mul_(self._per_entry[:, None]).flatten())

    def reweigh(self, state: Tensor, k: int) -> None:
        """Add what the labels' weights do in the two steps from state k, if autograd cannot."""
        if self._neighbours:
            moves = self._differences(lambda field: self._replay.advance_with(field, state, k, 2))
            self.slopes += self.u.flatten(1) @ moves.flatten(1).T

    @torch.no_grad()
    def _differences(self, function: Callable[[MeanField], Tensor]) -> Tensor:
        """The derivative of ``function`` in the weight of each label, along a new first axis."""
        if not self._neighbours:
            return torch.zeros(self._cells.size, dtype=torch.float64)
        terms = torch.stack([function(field) * weight for field, weight in self._neighbours])
        return terms[::2] + terms[1::2]


def _neighbours(field: MeanField, vertices: int) -> list[tuple[MeanField, float]]:
    """For each label, the fields with a vertex more and one fewer, and their weights in a slope."""
    cells, found = field.cells, []
    counts = np.bincount(equal_refinement(cells.widths, "fluctuations"))
    counts *= max(vertices // counts.sum(), 2)
    total = counts.sum()
    for one in np.eye(cells.size) if cells.size > 1 else ():
        for sign in 1, -1:
            moved = Cells((counts + sign * one) / (total + sign), cells.nodes)
            # A parabola's slope, less a multiple of the value itself, which all labels share.
            weight = sign * (total + sign) ** 2 / (2 * total)
            found.append((MeanField(field.problem, moved, probe=False), weight))
    return found


def _value(objective: Objective, kernels: dict[Feature, Tensor], field: MeanField) -> Tensor:
    return objective.value_at(kernels, _widths_of(field.cells))


def _widths_of(cells: Cells) -> Tensor | None:
    return None if are_equal(cells.widths) else torch.tensor(cells.widths)


def _quadrature(times: Sequence[float], horizons: Tensor) -> Tensor:
    """The weights of three times, in shape (3, rows), for a parabola in r = √(T - t).

    u meets the walls' condition only before T, so the integrand is smooth in r and not in t.
    """
    early, middle, late = (horizons - torch.tensor(times, dtype=torch.float64)[:, None]).sqrt()
    # The middle time's place between the other two, in r, without a difference of close numbers.
    place = (early + late) / (early + middle) / 2
    s, rule = (part[:, None] / 2 for part in gauss_rule(2))
    s = s + 0.5
    measure = rule * 2 * (early + s * (late - early)) * (times[2] - times[0]) / (early + late)
    parabolas = (
        (s - place) * (s - 1) / place,
        s * (s - 1) / (place * (place - 1)),
        s * (s - place) / (1 - place),
    )
    return (torch.stack(parabolas) * measure).sum(dim=1)


def _from_start(field: MeanField, replay: Replay, u: Tensor) -> Tensor:
    """2∬ Var u(0, X₀), for each row."""
    if field.start.is_averaged:  # What differs between the labels of one cell is not random.
        field = MeanField(field.problem, field.cells, probe=False)
    basis, every_cell = replay.basis(0), np.arange(field.cells.count)
    atoms = start_atoms(field, every_cell, 2 * basis.modes, replay.tape.accuracy)
    x, masses = map(torch.tensor, atoms)
    values = at_atoms(u, basis, field.problem.box, x)
    values = values - (values * masses).sum(dim=-1, keepdim=True)
    return (values.square() * masses).sum(dim=-1) @ torch.from_numpy(2 / field.cells.areas)
