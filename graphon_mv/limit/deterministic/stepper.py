"""The step controller of the deterministic engines, and the budget that it spends."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, OverBudgetError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.request import Request
from graphon_mv.progress import progress

#: What to do about any limit of these engines.
WAY_OUT = "Loosen tolerance, or use solve_limit, which has other engines."
#: A method's speed is measured over this many attempts.
_TRIAL = 6
#: Attempts in one run, beyond the few that each saved time needs: a minute or more of work.
_MOST_ATTEMPTS = 100_000
#: From the stress runs: the most that the rest of a run is expected to take over what it has taken.
_MOST_AHEAD = 1.5


class StepTooLong(Exception):
    """An implicit step's system was not solved, or the step would damp a mode that truly grows."""


class Budget:
    """The work that the runs of one call may do, in rough seconds that `Stepper.cost` counts."""

    def __init__(self, request: Request | None = None) -> None:
        self.most, self.spent = request.most_work if request else math.inf, 0.0
        #: The work that the finer runs are expected to take, over that of the first.
        self.finer_runs = 2.0
        self._rival = request.rival if request else None
        #: The last time of the call, the level of the present run, and what was spent before it.
        self._horizon, self._level, self._before = request.times[-1] if request else 0, 0, 0.0

    def note_level(self, level: int) -> None:
        """A new level starts a new run. That of level 0 will be followed by a finer one."""
        if level != self._level:
            self._level, self._before = level, self.spent

    def require(self, work: float, time: float) -> None:
        """Refuse unless ``work`` is left at ``time``, and tell the rival how much lies ahead."""
        if self.spent + work > self.most:
            raise OverBudgetError(
                f"At t = {time:.3g}, the run would take over {self.most:g} seconds of work.",
                WAY_OUT,
            )
        if self._rival:
            # Steps tend to grow in proportion to t, so the work goes like log t.
            done = self.spent - self._before
            ahead = work + done * min(math.log(self._horizon / time) if time else 0, _MOST_AHEAD)
            ahead += self.finer_runs * (done + ahead) * (not self._level)
            self._rival(max(ahead, 1.5 * self.spent))  # More and longer runs may follow.


class Stepper(ABC):
    """A state that moves by steps with an error estimate, in shares of the box's width.

    There are two methods: an explicit one, and a linearly implicit one whose steps are dearer but
    not limited by stiffness. When steps stop growing, the other method gets a short trial, and the
    one that covers more time for its work goes on.
    """

    #: The explicit method's estimate grows like the step to this power, and the other's like h³.
    order: int
    #: The step to try next.
    step: float
    #: One over the time in which the start changes.
    rate: float
    #: Whether the push of the walls is read at the saved times.
    reads_walls = True

    def __init__(
        self, classes: CellClasses, accuracy: float, level: int, time: float, budget: Budget | None
    ) -> None:
        self.classes, self.accuracy, self.level = classes, accuracy, level
        self.budget = budget or Budget()
        self.budget.note_level(level)
        self.time = self.start_time = self.horizon = time
        self.steps, self.implicit = 0, False
        #: Whether no function of (t, x, gamma) changes by itself before the next break.
        self.is_steady = not any(each.reads_time for each in classes.problem.coefficients)
        self._attempts, self._recent = 0, deque([time], maxlen=_TRIAL + 1)
        #: During a trial: the time that the other method covered for its work, and its next step.
        self._incumbent: tuple[float, float] | None = None
        #: Work since the last trial, and how many trials' worth of it must pass before the next.
        self._waited, self._patience = 0.0, 1
        self._milestone = time

    @abstractmethod
    def attempt(self, step: float) -> float:
        """Try a step by the method that ``implicit`` names, and give its error."""

    @abstractmethod
    def accept(self, step: float) -> bool:
        """Keep the step last tried; or else make the state finer, so that it can be tried again."""

    @abstractmethod
    def cost(self, implicit: bool) -> float:
        """The rough seconds that an attempt takes."""

    @abstractmethod
    def position(self) -> Tensor:
        """Numbers of order one that stop moving only at rest."""

    def next_break(self) -> float:
        """The next time that a step must not cross. It is asked again at that time."""
        return math.inf

    def longest_step(self) -> float:
        """A bound on the next step of a first run, for a reason that its error would not show."""
        return math.inf

    def may_be_stiff(self, step: float) -> bool:
        """Whether stability may be what holds explicit steps to this length."""
        return True

    def visit(self, times: Array, description: str) -> Iterator[float]:
        """Stop at each of ``times``."""
        self.horizon = float(times[-1])
        with progress(description, self.horizon, unit="time") as bar:
            for saved in times.tolist():
                while self.time < saved:
                    end = self.next_break()
                    end = saved if end > saved * (1 - 1e-12) else end
                    # A finer run takes finer steps even where these stops are what limits them.
                    # Enough steps also let a growing mode be seen while it is below the accuracy.
                    longest = min(end - self.time, (self.horizon - self.start_time) / 8)
                    while self.time < end:
                        bound = min(longest, self.longest_step()) / (self.level + 1)
                        self._advance(end, bound, end == saved)
                        self._choose_method()
                        self._refuse_if_hopeless(len(times))
                        bar.update(self.time - bar.n)
                yield saved

    def _advance(self, end: float, longest: float, is_saved: bool) -> None:
        pieces = max(math.ceil((end - self.time) / min(self.step, longest) - 1e-9), 1)
        step = (end - self.time) / pieces
        if is_saved and self.reads_walls and self.level and pieces == 1 and step > self.step / 3:
            # The density at a wall remembers only the last step, so a short one makes it accurate.
            pieces, step = 2, 0.8 * step
        try:
            error = self.attempt(step) / self.accuracy
        except StepTooLong:
            error = math.inf
        # The usual controller, with its customary safety factor and limits on the change.
        order = 3 if self.implicit else self.order
        factor = 0.85 * max(error, 1e-12) ** (-1 / order) if math.isfinite(error) else 0
        if not error <= 1:
            self.step = step * max(factor, 0.2)
            if self.step <= 1e-15 * self.time or self.step < 1e-30 * end:
                raise self.classes.field.drift.undefined(self.time)
        elif self.accept(step):
            self.time = end if pieces == 1 else self.time + step
            self.step = min(factor * step, 4 * max(step, self.step))
            self.steps += 1

    def _choose_method(self) -> None:
        """Count the last attempt, and begin or end a trial."""
        cost = self.cost(self.implicit)
        self.budget.spent += cost
        self._waited += cost
        self._recent.append(self.time)
        if len(self._recent) <= _TRIAL:
            return
        mean_step = (self.time - self._recent[0]) / _TRIAL
        if self._incumbent is not None:
            (speed, step), self._incumbent = self._incumbent, None
            self._waited, self._patience = 0, min(2 * self._patience, 16)
            if mean_step / cost < speed:
                self._switch(step)
            return
        if not 0 < 40 * mean_step < self.time - self.start_time:  # Steps still grow with t.
            return
        # Trials take at most half of the work, and ever less. What is left must cost several.
        trial = _TRIAL * (other_cost := self.cost(not self.implicit))
        if (
            self._waited > self._patience * max(trial, 3 * _TRIAL * cost)
            and (self.horizon - self.time) * cost > 3 * trial * mean_step
        ):
            self._waited = 0
            is_held_back = self.step < 2 * mean_step  # By its error, and not by stops.
            if self.implicit or (is_held_back and self.may_be_stiff(mean_step)):
                self._incumbent = mean_step / cost, self.step
                self._switch(1.5 * mean_step * other_cost / cost)

    def _switch(self, step: float) -> None:
        self.implicit, self.step = not self.implicit, step
        self._recent = deque([self.time], maxlen=_TRIAL + 1)

    def _refuse_if_hopeless(self, saves: int) -> None:
        self.budget.require(0, self.time)
        self._attempts += 1
        if self._attempts % 2000:
            return
        covered, self._milestone = self.time - self._milestone, self.time
        # Early steps may be short only because the start is sharp, and late ones grow near rest.
        left = min(self.horizon - self.time, 1000 / self.rate if self.rate else math.inf)
        is_slow = self._attempts > 2000 and 2000 * left > 10 * _MOST_ATTEMPTS * covered
        if is_slow or self._attempts > _MOST_ATTEMPTS + 8 * saves:
            raise EngineLimitError(
                f"times reach {self.horizon:g}, but {self.steps:,} steps led only to "
                f"t = {self.time:g}: the drift or sigma keeps changing abruptly.",
                WAY_OUT,
            )
