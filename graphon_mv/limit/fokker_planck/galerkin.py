"""One run of the Fokker-Planck equation, with as many modes as it needs at each time."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient, Reads
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.stepper import Budget, Stepper
from graphon_mv.limit.fokker_planck.boundary_layers import (
    modes_to_leave_walls,
    presses_on_wall,
    refuse_thin_layers,
    speed_of,
    squeeze_of,
    without_ringing,
)
from graphon_mv.limit.fokker_planck.equation import Equation, Point, diffusion_at
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.modes import Modes
from graphon_mv.limit.fokker_planck.step_loop import LONGEST_ROW, StepLoop
from graphon_mv.limit.fokker_planck.steps import (
    compiled_step,
    exact_diffusion,
    explicit_step,
    implicit_step,
)
from graphon_mv.limit.schedule import Schedule
from graphon_mv.limit.solution import LOCAL_TIMES
from graphon_mv.objectives.features import IDENTITY, Feature

#: The entries of all classes' matrices, past which implicit steps are not taken: 400 MB.
_MOST_ENTRIES = 5e7


class Galerkin(Stepper):
    """The densities of all classes.

    Parameters
    ----------
    times
        When the density will be read.
    tolerance
        A first reading so early that this cannot be met is refused.
    bins
        If there are any, the density itself must be resolved, at any cost.
    start, time
        Values and weights of atoms at that time, in place of the problem's start.
    schedule
        What the coefficients do in time, unless they cannot change.
    """

    order = 4
    equation_type: type[Equation] = Equation
    _now: Point
    _next: Point

    def __init__(
        self,
        classes: CellClasses,
        accuracy: float,
        level: int,
        times: Array | float,
        *,
        tolerance: float = math.inf,
        bins: int = 0,
        reads_walls: bool = False,
        start: tuple[Tensor, Tensor] | None = None,
        time: float = 0.0,
        schedule: Schedule | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(classes, accuracy, level, time, budget)
        problem, times = classes.problem, np.atleast_1d(times)
        self.centre, self.radius = sum(problem.box) / 2, problem.width / 2
        self._schedule, self.reads_walls = schedule, reads_walls
        self._is_additive = not problem.diffusion.depends_on_entry
        #: The schedule if an additive D may change before the next break, and else None.
        self._varying = schedule if self._is_additive else None
        #: What each of a user's functions reads before the next break.
        self._reads: dict[Coefficient, Reads] = {}

        values, weights, forces = (
            (*start, classes.forces(time, classes.moments(*start))) if start else classes.at_start()
        )
        speed, moments = speed_of(classes, forces, values, weights), forces.moments
        # The modes must serve at the first reading, or once the drift has crossed a quarter box.
        delays = times[times > time] - time
        first = min(delays.min(initial=math.inf), 0.5 / speed if speed else math.inf)
        early = [time + first * share for share in (0.1, 0.5, 0.9)] if schedule else [time]
        diffusions = [diffusion_at(classes, t, moments[0]) for t in early]
        diffusion = sum(float(each.min()) for each in diffusions) / len(early)
        refuse_thin_layers(classes, speed, diffusion, time, times[-1])
        fewest = modes_to_leave_walls(classes, values, weights, diffusion, delays, tolerance)
        squeeze = squeeze_of(classes, forces := forces._replace(time=early[0]))
        peclet = (squeeze + speed * (not self._is_additive)) / diffusion if diffusion else 0
        at_start = early[0], moments[0]
        self._modes = Modes(
            classes, accuracy, level, diffusion * first, peclet, fewest, bins, at_start
        )
        self.rate = speed + diffusion
        self.step = min(first, accuracy**0.4 / 2 / self.rate) if self.rate else first

        self.values, self.weights = start or classes.atoms(2 * self.basis.modes, accuracy)
        z = 2 * (self.values - problem.box[0]) / problem.width - 1
        # A wall with no noise would take the ringing for an atom, and push on that.
        fades = self._modes.is_singular and presses_on_wall(classes, forces)
        if self._modes.falls_short or self._modes.is_singular:
            density = without_ringing(self.basis, z, self.weights, fades)
        else:
            density = self.basis.project(z, self.weights)
        state = (self.basis.to_state @ density.T).T
        self._take_up_basis(early[0])
        self._start_at(early[0], state, diffusions[0], forces.partials)
        self._unpushed = self._now.read(self.basis.to_readings).numpy()[2:]
        # A run takes 20 steps or more, and is checked by a finer one.
        self.budget.require(20 * self.cost(False), time)

    @property
    def basis(self) -> Basis:
        """The present basis."""
        return self._modes.basis

    @property
    def most_modes(self) -> int:
        """The modes of the largest basis so far."""
        return self._modes.most

    @property
    def density(self) -> Tensor:
        """The coefficients in `basis`, of shape (classes, modes)."""
        return self._now.state[:, :-2]

    @property
    def diffusion(self) -> Tensor:
        """D: a column, or one number for all classes."""
        return self._now.diffusion

    @property
    def moments(self) -> Tensor:
        """Mₖ = E φₖ(X), of shape (features, classes)."""
        return self._now.moments

    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each class, for any feature."""
        if feature is IDENTITY:
            return self.moments[0]
        inner, on_walls = self.parts
        mean = inner @ self._equation.transport.to_mean_of(feature)
        if on_walls.any():
            return mean + on_walls @ feature(inner.new_tensor(self.classes.problem.box))
        return mean

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        """`density` without its atoms on the two walls, and their masses."""
        inner, masses = self._equation.split(self._now.state, self._now.values)
        return inner[:, :-2], inner.new_zeros(len(inner), 2) if masses is None else masses

    @property
    def pushes(self) -> Tensor:
        """The rates of the two local times on [-1, 1], of shape (classes, 2)."""
        now, nodes = self._now, self._equation.nodes
        if self._is_additive:
            return self.diffusion * (self.density @ self.basis.at_walls)
        assert nodes
        assert now.values
        return nodes.pushes(now.state, now.values, now.partials)

    @property
    def drift(self) -> Tensor:
        """The mean of the drift of X."""
        return self.radius * self._now.rate[:, -2]

    def readings(self) -> dict[str, Tensor]:
        """The variance of X, and its two mean local times."""
        found = self._now.read(self.basis.to_readings).numpy()
        variance = self.radius**2 * (found[1] - found[0] ** 2)
        rows = map(torch.from_numpy, (variance, *(self.radius * (found[2:] - self._unpushed))))
        return dict(zip(("variance", *LOCAL_TIMES), rows, strict=True))

    def position(self) -> Tensor:
        return self._now.read(self.basis.to_readings[:, :2]).T

    def next_break(self) -> float:
        if self._schedule is None:
            return math.inf
        classes, now, gamma = self.classes, self._now, self.moments[0]
        end = self._schedule.next_break(
            classes.field, self.time, classes.on_cells(gamma.clamp(*classes.problem.box))
        )
        ahead = self.time, min(end, self.horizon)
        self.is_steady = self._schedule.is_steady(classes.field, *ahead)
        may_vary = self._is_additive and classes.problem.diffusion.depends_on_time
        self._varying = (
            self._schedule if may_vary and not self._schedule.is_constant(*ahead) else None
        )
        if nodes := self._equation.nodes:
            self._reads = {f: self._schedule.reads(f, *ahead) for f in classes.problem.coefficients}
            nodes.assume(self._reads)
        # The coefficients may have jumped.
        self._now = self._equation.at(Schedule.within(*ahead, 0), now.state, None)
        return end

    def attempt(self, step: float) -> float:
        self._next, sizes, error = self._take(step)
        size, ripples, tail, lower_tail = sizes.tolist()
        self._next_tails = ripples, tail, lower_tail
        # Errors in the last modes hardly count in that norm, so they have a limit of their own.
        # Its floor keeps them from shortening the steps at a fine tolerance.
        ripples *= 4 * self.accuracy / max(self._modes.allowed_tail, 2e-5)
        return max(size, ripples) + error

    def accept(self, step: float) -> bool:
        ripples, tail, _ = self._next_tails
        # A step that lands far outside the basis is tried again in a larger one.
        is_kept = tail <= 30 * (self._modes.allowed_tail + ripples)
        change = 1
        if is_kept:
            values = self._now.values
            nodal = None if values is None else values.diffusion
            smoothing = step * (self.diffusion if nodal is None else nodal.mean(1)).numpy().min()
            self._now, change = self._next, self._modes.change_after(smoothing, *self._next_tails)
        self._modes.note_walls(self._now.values)
        if change:
            self._change_basis(change)
        if self.steps % 50 == 49:
            self._look_ahead()
        return is_kept

    def cost(self, implicit: bool) -> float:
        # Fitted to timings on one core: overheads, passes over the state, and matrix products.
        rows, size = self.classes.count, len(self._equation.decay)
        classes, nodes = self.classes, self._equation.nodes
        features, coefficients = len(classes.field.features), len(classes.problem.coefficients)
        forces = features * classes.cost + (nodes.cost() if nodes else 0)
        if self._varying and classes.problem.diffusion.depends_on_graphon:
            forces += 6e-4  # Each stage calls σ on a matrix.
        products = (features + 3 * coefficients) * size * (rows + 8 * coefficients)
        stages = 4 * forces + size * (3e-8 * rows + 4e-10 * products)
        if not implicit:
            return (5e-4 + stages) * (1 if self.is_steady else 1.25)
        if rows * size**2 > _MOST_ENTRIES:
            return math.inf
        jacobian = min(rows * features, 10) * (3e-4 + 2 * forces / features)
        solves = rows * size**2 * (3e-8 + 6e-11 * size) * (1 + coefficients)
        return 2e-3 + stages + jacobian + solves

    def _take(self, step: float) -> tuple[Point, Array, float]:
        """The next point, the norms of its `_error_squares`, and the size of any further error."""
        given = self._now, step, self._varying
        if self.implicit:
            point, gap, error = implicit_step(self, self._equation, *given)
        else:
            exact = exact_diffusion(self, *given)
            if self._loop and (found := compiled_step(self, self._loop, *given, exact)):
                return found
            point, gap, error = explicit_step(self, self._equation, *given, exact)
        return point, self.classes.norm_from_squares(self._error_squares(gap, point.state)), error

    def _error_squares(self, gap: Tensor, state: Tensor) -> Tensor:
        """In each class, the squared size of a gap, of its tail, and of the state's two tails."""
        tails = torch.cat([rows @ self._modes.to_tails for rows in (gap, state)], dim=1)
        squares = tails.square_().view(len(gap), 4, -1).sum(dim=2).T
        squares[1] = squares[0]
        squares[0] = gap.square_() @ self._equation.error_weights
        return squares

    def _look_ahead(self) -> None:
        """Give up early if half the present push on a wall would be too much for later noise."""
        push = self.pushes.amax(dim=1)
        speed, gamma = float(push.minimum(self._now.rate[:, -2].abs()).max()) / 2, self.moments[0]
        times = np.linspace(self.time, self.horizon, 34)[1:-1].reshape(8, 4).tolist()
        for stretch in times:  # The largest of four, so that a passing lull does not count.
            diffusion = max(float(diffusion_at(self.classes, t, gamma).min()) for t in stretch)
            refuse_thin_layers(self.classes, speed, diffusion, stretch[0], self.horizon)

    def _change_basis(self, change: int) -> None:
        now, loop = self._now, self._loop
        matrix = self._modes.move(change, now.time)
        self._take_up_basis(now.time)
        to_tails = self._modes.to_tails
        if loop and change < 0 and (point := loop.shrink(now, matrix, self._equation, to_tails)):
            self._now = point
        else:
            self._start_at(now.time, now.read(matrix).T, now.diffusion, now.partials)

    def _take_up_basis(self, t: float) -> None:
        # As measured: the matrices of an entrywise term cost more than hundreds of steps.
        terms = len(self.classes.field.entrywise) + len(self.classes.problem.coefficients)
        work = 1.5e-9 * terms * len(self.basis.decay) ** 3
        # In the stress runs a sharp density needed far shorter steps in its finer runs.
        self.budget.finer_runs = max(self.budget.finer_runs, self.basis.modes / 12)
        self.budget.require(work, t)
        self.budget.spent += work
        self._equation = self.equation_type(self.classes, self.basis, self.accuracy)
        if self._equation.nodes:
            self._equation.nodes.assume(self._reads)

    def _start_at(self, t: float, state: Tensor, diffusion: Tensor, partials: Tensor) -> None:
        """Go on from a state whose D and partials are known to rounding."""
        is_plain = self.equation_type is Equation and not self._equation.nodes
        suits = is_plain and len(self.basis.decay) <= LONGEST_ROW
        self._loop = StepLoop(self._equation, self._modes.to_tails) if suits else None
        point = self._loop and self._loop.at(t, state, diffusion, partials)
        self._now = point or self._equation.at(t, state.contiguous(), None)
