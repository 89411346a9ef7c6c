"""Error control for the deterministic engines: within a run, and between runs."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import Lumps, LumpsParted
from graphon_mv.problem import Problem
from graphon_mv.progress import progress

Outcome = TypeVar("Outcome")

#: These four are shares of the box's width.
DEFAULT_TOLERANCE = 1e-6
_FINEST_TOLERANCE = 1e-11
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

    def __init__(self, lumps: Lumps, accuracy: float, level: int) -> None:
        self.lumps, self.accuracy, self.level = lumps, accuracy, level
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
            raise ValueError(
                f"times reach {self.horizon:g}, but {self.steps:,} steps led only to "
                f"t = {self.time:g}, because the problem is stiff. Shorten times, soften the "
                "objective's penalties, or use simulate_limit."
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


def relative_tolerance(problem: Problem, tolerance: Any) -> float:
    """``tolerance`` as a share of the box's width."""
    if tolerance is None:
        return DEFAULT_TOLERANCE
    share = checks.positive("tolerance", tolerance) / problem.width
    finest = _FINEST_TOLERANCE * max(1, max(map(abs, problem.box)) / problem.width / 100)
    if share < finest * (1 - 1e-9):
        raise ValueError(
            f"tolerance={tolerance} is finer than rounding allows. "
            f"Use at least {finest * problem.width:.1g}."
        )
    return share


def refine(
    lumps: Lumps,
    run: Callable[[float, int], Outcome],
    gap: Callable[[Outcome, Outcome], float],
    tolerance: float,
    accuracy: float,
) -> tuple[Outcome, float]:
    """Repeat ``run(accuracy, level)``, ever finer, until the ``gap`` of two is within tolerance.

    Consecutive runs are shaken in opposite ways at the level of rounding, so that they also
    disagree where an unstable state lets rounding decide. Gives the finer run and the gap.
    """
    problem = lumps.problem
    shake = _ROUNDING * max(1, max(map(abs, problem.box)) / problem.width / 50)

    def shaken_run(level: int, sign: int) -> Outcome:
        while True:
            lumps.shake(sign * shake)
            try:
                with torch.no_grad():
                    return run(max(accuracy, _FINEST_ACCURACY), level)
            except LumpsParted:
                continue

    coarse, gaps = shaken_run(0, 1), [math.inf, math.inf]
    for level in itertools.count(1):
        accuracy /= 12 if level == 1 else min(max(8, 2 * gaps[-1] / tolerance), 100)
        sign = (-1) ** level
        fine = shaken_run(level, sign)
        gaps.append(gap(coarse, fine))
        if gaps[-1] <= tolerance:
            break
        stuck = level == _MOST_RUNS - 1 or gaps[-1] > gaps[-3] / 3
        differ = f"{gaps[-1] * problem.width:.2g}, past tolerance={tolerance * problem.width:.2g}"
        suspect = stuck or gaps[-1] > 100 * tolerance
        if suspect and gap(fine, shaken_run(level, -sign)) > gaps[-1] / 2:
            raise ValueError(
                f"initial leads to an unstable state, which amplifies rounding errors to {differ}. "
                "Perturb initial to choose a branch, or stop at an earlier time."
            )
        if stuck:
            raise ValueError(
                f"Ever finer runs still differ by {differ}: the problem is too rough. "
                "Loosen tolerance, or use simulate_limit."
            )
        coarse = fine
    return fine, gaps[-1]
