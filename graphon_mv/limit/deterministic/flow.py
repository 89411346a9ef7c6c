"""Weighted atoms that follow dX = b dt + dL⁻ - dL⁺."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.atoms import atom_fields
from graphon_mv.limit.deterministic.cell_classes import CellClasses, Forces
from graphon_mv.limit.deterministic.intervals import Intervals, WholeBox
from graphon_mv.limit.deterministic.record import MeanOf
from graphon_mv.limit.deterministic.rosenbrock import GAMMA, Jacobian, rosenbrock_step
from graphon_mv.limit.deterministic.stepper import Budget, Stepper, StepTooLong
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.schedule import Schedule


def atoms_for(accuracy: float) -> int:
    """How many atoms stand for a continuous law.

    A wall puts a kink in the quantile function, which costs the square of their spacing.
    """
    return max(16, int(0.15 / accuracy**0.5))


class Flow(Stepper):
    """The atoms of all classes, moved by the Bogacki-Shampine pair or by a Rosenbrock method.

    Within a step an atom may pass a wall, but it feels the drift at the wall. Its overshoot is
    then the wall's push, so an arrival needs no short step. `Intervals` does the like for kinks.
    """

    order = 3

    def __init__(
        self,
        classes: CellClasses,
        accuracy: float,
        level: int,
        *,
        start: tuple[Tensor, Tensor] | None = None,
        time: float = 0.0,
        schedule: Schedule | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(classes, accuracy, level, time, budget)
        self._schedule = schedule if classes.field.drift.depends_on_time else None
        values, self.weights = start or classes.atoms(atoms_for(accuracy), accuracy)
        self._box, self._width = classes.problem.box, classes.problem.width
        self._masses, self._edges = self.weights.abs(), torch.from_numpy(classes.kinks.edges)
        self._room, self._was_stopped = WholeBox(classes), torch.tensor(False)
        forces = classes.forces(time, classes.moments(values, self.weights))
        self._arrive(values, forces, self._room.drift(forces, values))
        #: E L⁻ and E L⁺, of shape (2, classes).
        self.local_times = values.new_zeros(2, classes.count)
        self.rate = float(self.drift.abs().max()) / self._width
        if not math.isfinite(self.rate):
            raise classes.field.drift.undefined(time)
        self.step = 0.1 * accuracy ** (1 / 3) / self.rate if self.rate else math.inf

    def observed(self) -> tuple[MeanOf, dict[str, Tensor]]:
        """The arguments of `Record.add` for the present time."""
        mean_of, fields = atom_fields(self.classes, self.forces.time, self.values, self.weights)
        held = self.drift * self._is_held()
        on_walls = (self.values == self._box[0]) | (self.values == self._box[1])
        fields["drift"] = ((self.drift - held * ~on_walls) * self.weights).sum(dim=1)
        fields["wall_lo"], fields["wall_hi"] = self._by_wall(-held * on_walls)
        fields["local_time_lo"], fields["local_time_hi"] = self.local_times
        return mean_of, fields

    def law(self) -> tuple[Tensor, Tensor]:
        """The atoms in order, and their weights."""
        values, order = self.values.sort(dim=1)
        return values, self.weights.gather(1, order)

    def next_break(self) -> float:
        if self._schedule is None:
            return math.inf
        classes, moments = self.classes, self.forces.moments
        end = self._schedule.next_break(classes.field, self.time, classes.on_cells(moments[0]))
        # The drift may have jumped.
        forces = classes.forces(Schedule.within(self.time, min(end, self.horizon), 0), moments)
        self._arrive(self.values, forces, self._room.drift(forces, self.values))
        return end

    def attempt(self, step: float) -> float:
        x, first, room = self.values, self.drift, self._room

        def rate(share: float, free: Tensor) -> Tensor:
            self._next = self._evaluate(Schedule.within(self.time, self.time + step, share), free)
            return self._next[2]

        if self.implicit:
            free, gap = rosenbrock_step(
                self,
                self._jacobian(step),
                x,
                first.expand_as(x),
                lambda share, free: rate(share, free).expand_as(x),
                step,
            )
        else:
            second = rate(0.5, x.add(first, alpha=step / 2))
            third = rate(0.75, x.add(second, alpha=3 * step / 4))
            free = x.add(first.add(second, alpha=1.5).add_(third, alpha=2), alpha=2 / 9 * step)
            gap = second.add(first, alpha=-5 / 6).add_(third, alpha=4 / 3)
            gap.sub_(rate(1, free), alpha=1.5).mul_(step / 12)
        new, forces, last = self._next
        error = gap.abs() + room.carry_error(free, forces, last, step)
        # Where the drift turns within the step, the furthest point may lie beyond a wall.
        turning = first * last < 0
        if turning.any():
            back = torch.where(turning, step / 2 * last**2 / (last - first), 0)
            furthest = free - back
            missed = (room.clamp(furthest) - furthest) * (back * (new - furthest) > 0)
            error = error + missed.abs()
        self._free = free
        by_class = (error * self._masses).sum(dim=1)
        size = float(self.classes.norm_from_squares(by_class.square())) / self._width
        return max(size, self.accuracy * self._leap(new) ** 3)

    def accept(self, step: float) -> bool:
        new, free, room = self._next[0], self._free, self._room
        self.local_times = self.local_times + self._by_wall(new - room.carry(free))
        self._was_stopped = (new != free) & (new == room.clamp(free))
        self._arrive(*self._next)
        return True

    def cost(self, implicit: bool) -> float:
        # Fitted to timings on one core: the calls' overhead, and the work for each atom.
        features = len(self.classes.field.features)
        explicit = features * (4e-4 + 3e-8 * self.values.numel()) + 3 * self.classes.cost
        explicit += 3 * self.classes.cost_of(
            self.classes.field.drift.function, self.values.shape[1]
        )
        return 7 * explicit if implicit else explicit

    def position(self) -> Tensor:
        return self.values / self._width

    def may_be_stiff(self, step: float) -> bool:
        linear = Linearisation(self.classes.problem, self._partials, self.forces.moments)
        direction = torch.from_numpy(np.random.default_rng(0).random(self.values.shape))
        radius = linear.stiffness(self.values, direction, 2)[0] + float(
            self._own_slope().abs().max()
        )
        return step * radius > 0.5  # The explicit method is stable up to 2.5.

    def _arrive(self, values: Tensor, forces: Forces, drift: Tensor) -> None:
        if len(self.classes.kinks.jumps):
            self._room = Intervals(self.classes, forces, values)
            drift = self._room.drift(forces, values)
        self.values, self.forces, self.drift = values, forces, drift

    def _evaluate(self, t: float, free: Tensor) -> tuple[Tensor, Forces, Tensor]:
        """Where atoms that moved freely end up, the forces there, and the atoms' drift."""
        values = self._room.carry(free).clamp(*self._box)
        forces = self.classes.forces(t, self.classes.moments(values, self.weights))
        return values, forces, self._room.drift(forces, values)

    def _leap(self, new: Tensor) -> float:
        """Above 1 if an atom went so far that it may have passed a state at rest unseen."""
        leap = float((new - self.values).abs_().max()) / self._width * 4 * (self.level + 1)
        if len(self._edges):
            before, after = (torch.searchsorted(self._edges, x) for x in (self.values, new))
            moved = (new - self.values).abs() > self.accuracy * self._width
            if (((after - before).abs() > 2) & moved).any():
                return max(leap, 1.7)
        return leap

    def _is_held(self) -> Tensor:
        """Whether the drift presses an atom against a wall, or against a kink that stops it."""
        ahead = self.values + self.drift.sign() * (1e-12 * self._width)
        at_end = self._room.clamp(ahead) != ahead
        return at_end & (self._room.carry(ahead).clamp(*self._box) == self._room.clamp(ahead))

    def _own_slope(self) -> Tensor:
        """∂b/∂x at fixed forces, by a central difference."""
        above, below = (
            self._room.inside((self.values + shift * self._width).clamp_(*self._box))
            for shift in (1e-7, -1e-7)
        )
        change = self._room.drift(self.forces, above) - self._room.drift(self.forces, below)
        return (change / (above - below)).nan_to_num(0)

    def _jacobian(self, step: float) -> Jacobian:
        # A stiff force on the last step's error may seem to free an atom, which then stays put.
        moves, x = ~(self._is_held() | self._was_stopped), self._room.inside(self.values)
        own, repulsion = self._own_slope() * moves, x.new_zeros(len(x))
        own = torch.where(self.weights == 0, own.clamp(max=0), own)
        if x.shape[1] == 1:  # The mean field may hold a lone atom on a hilltop, so it judges both.
            own, repulsion = own.clamp(max=0), own[:, 0].clamp(min=0)
        if step * float(own.max()) > 1 / (2 * self.level + 2):
            raise StepTooLong
        slopes = [torch.ones_like(x), *(f.slope(x) for f in self.classes.field.entrywise)]
        answers, scale = -torch.stack(slopes, dim=1), 1 / (1 - GAMMA * step * own[:, None])
        reader = (answers * -(self.weights * moves)[:, None]).mT
        return Jacobian(
            self.forces.moments,
            self._partials,
            lambda r: r * scale,
            answers,
            lambda rows: rows @ reader,
            repulsion,
        )

    def _partials(self, moments: Tensor) -> Tensor:
        return self.classes.mean_partials(self.forces.time, self.values, self.weights, moments)

    def _by_wall(self, push: Tensor) -> Tensor:
        """The means of the parts of a push that come from the lower wall and from the upper."""
        return (torch.stack([push, -push]).clamp_(min=0) * self.weights).sum(dim=2)
