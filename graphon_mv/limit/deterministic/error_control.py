"""Error control for the deterministic engines: within a run, and between runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.limit.deterministic.cell_classes import CellClasses, ClassesSplit
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.limit.solution import Solution
from graphon_mv.progress import progress

#: These two are shares of the box's width.
_FINEST_ACCURACY = 2e-14
_ROUNDING = 2e-14

_MOST_STEPS = 100_000
_MOST_RUNS = 6
_WINDOW_STEPS = 40


class Stepper(ABC):
    """A state that moves by steps with an error estimate, in shares of the box's width."""

    #: The estimate grows like the step to this power.
    order: int
    #: The step to try next.
    step: float
    #: One over the time in which the start changes.
    pace: float
    #: Whether the equation is free of t, so that a state at rest stays there.
    autonomous = True

    def __init__(self, classes: CellClasses, accuracy: float, level: int) -> None:
        self.classes, self.accuracy, self.level = classes, accuracy, level
        self.time, self.horizon, self.steps = 0.0, 0.0, 0
        self._milestone = 0.0, 0
        self.resting, self._longest = False, math.inf
        self._window: tuple[float, int, Tensor] | None = None

    @abstractmethod
    def attempt(self, step: float) -> float:
        """Try a step, and give its error."""

    @abstractmethod
    def accept(self, step: float) -> None:
        """Keep the step last tried."""

    @abstractmethod
    def coast(self, duration: float) -> None:
        """Let the local times grow at a state at rest."""

    @abstractmethod
    def outline(self) -> Tensor:
        """Numbers of order one that stop moving only at rest."""

    def visit(self, times: Array, description: str) -> Iterator[float]:
        """Stop at each of ``times``."""
        self.horizon = float(times[-1])
        with progress(description, self.horizon, unit="time") as bar:
            for end in times.tolist():
                # A finer run takes finer steps even where the saved times are what limits them.
                # Enough of them also let a growing mode be seen while it is below the accuracy.
                longest = min(end - self.time, self.horizon / (8 if self.autonomous else 32))
                longest /= self.level + 1
                while self.time < end:
                    self._advance(end, longest, _MOST_STEPS + _MOST_RUNS * len(times))
                    bar.update(self.time - bar.n)
                yield end

    def _advance(self, end: float, longest: float, most_steps: int) -> None:
        if self.resting:
            self.coast(end - self.time)
            self.time = end
            return
        limit = min(self.step, longest, self._longest)
        pieces = max(math.ceil((end - self.time) / limit - 1e-9), 1)
        step = (end - self.time) / pieces
        if pieces == 1 and self.level and step > self.step / 3:
            # The density at a wall remembers only the last step, so a short one makes it accurate.
            pieces, step = 2, 0.8 * step
        error = self.attempt(step) / self.accuracy
        factor = 0.85 * max(error, 1e-12) ** (-1 / self.order) if math.isfinite(error) else 0
        if error <= 1:
            self.time = end if pieces == 1 else self.time + step
            self.step = min(factor * step, 4 * max(step, min(self.step, self._longest)))
            self.steps += 1
            self.accept(step)
            self._watch_for_rest()
        else:
            self.step = step * max(factor, 0.2)
            if self.step <= 1e-15 * self.time or self.step < 1e-30 * end:
                raise non_finite(self.time)
        if self.steps > most_steps or (self.steps % 2000 == 0 and self._is_hopeless()):
            raise EngineLimitError(
                f"times reach {self.horizon:g}, but {self.steps:,} steps led only to "
                f"t = {self.time:g}, because the problem is stiff.",
                "Shorten times, soften the objective's penalties, or use simulate_limit.",
            )

    def _is_hopeless(self) -> bool:
        """Whether, at the pace of the last steps, neither the horizon nor rest is within reach."""
        (time, steps), self._milestone = self._milestone, (self.time, self.steps)
        left = min(self.horizon - self.time, 1000 / self.pace if self.pace else math.inf)
        # Early steps may be short only because the start is sharp.
        return steps > 0 and left * (self.steps - steps) > 10 * _MOST_STEPS * (self.time - time)

    def _watch_for_rest(self) -> None:
        """Compare the state with that of a while ago, so that a long horizon costs nothing."""
        if not self.autonomous or self.steps % _WINDOW_STEPS or self.time * self.pace < 1:
            return
        if self._window is not None:
            time, steps, outline = self._window
            if self.time < 1.25 * time:
                return
            change = float((self.outline() - outline).abs().max())
            self.resting = change < 5 * _ROUNDING
            # Steps at the edge of stability keep the state trembling, and shorter ones let it rest.
            if change > 100 * self.accuracy:
                self._longest = math.inf
            elif self._longest == math.inf:
                self._longest = 0.6 * (self.time - time) / (self.steps - steps)
        self._window = self.time, self.steps, self.outline()


def non_finite(time: float) -> ValueError:
    """The error for a run that cannot go on."""
    return ValueError(
        f"The drift turned non-finite or unbounded at t = {time:.6g}: the objective's derivative "
        "has a singularity there. Keep the box inside the objective's domain, or smooth it."
    )


def shaken(classes: CellClasses, sign: int, run: Callable[[], Solution]) -> Solution:
    """``run()`` with Γ misread at the level of rounding, begun again whenever a class splits."""
    problem = classes.problem
    size = _ROUNDING * max(1, max(map(abs, problem.box)) / problem.width / 50)
    while True:
        classes.shake(sign * size)
        with suppress(ClassesSplit), torch.no_grad():
            return run()


def to_tolerance(
    classes: CellClasses, run: Callable[[float, int], Solution], tolerance: float, accuracy: float
) -> Refined[Solution]:
    """Repeat ``run(accuracy, level)``, ever finer, until two runs agree within ``tolerance``.

    Consecutive runs are shaken in opposite ways at the level of rounding, so that they also
    disagree where an unstable state lets rounding decide. The finer run gets its ``errors``.
    """
    width = classes.problem.width

    def at(level: int, sign: int) -> Solution:
        return shaken(classes, sign, partial(run, max(accuracy, _FINEST_ACCURACY), level))

    def gap(coarse: Solution, fine: Solution) -> float:
        return fine.worst(fine.gaps(coarse))

    def finer(state: Refined[Solution]) -> Solution:
        nonlocal accuracy
        gaps, level = [math.inf, math.inf, *state.errors], len(state.errors)
        if level:
            stuck = level == _MOST_RUNS - 1 or gaps[-1] > gaps[-3] / 3
            differ = f"{gaps[-1] * width:.2g}, past tolerance={tolerance * width:.2g}"
            suspect = stuck or gaps[-1] > 100 * tolerance
            if suspect and gap(state.fine, at(level, -((-1) ** level))) > gaps[-1] / 2:
                raise UnstableStateError(
                    f"initial leads to an unstable state, which amplifies rounding errors to "
                    f"{differ}.",
                    "Perturb initial to choose a branch, or stop at an earlier time.",
                )
            if stuck:
                raise EngineLimitError(
                    f"Ever finer runs still differ by {differ}: the problem is too rough.",
                    "Loosen tolerance, or use simulate_limit.",
                )
        accuracy /= min(max(8, 2 * gaps[-1] / tolerance), 100) if level else 12
        return at(level + 1, (-1) ** (level + 1))

    runs = refine(at(0, 1), finer, gap, tolerance)
    runs.fine.errors = runs.fine.gaps(runs.coarse)
    return runs
