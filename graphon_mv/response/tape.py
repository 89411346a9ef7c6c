"""The steps and bases that the Fokker-Planck engine chose, kept so that they can be replayed."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array, require_later_time
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.calls.arguments import Call
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.fokker_planck.equation import Point
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.solve import first_accuracy, prepared
from graphon_mv.limit.labels.grids import needs_equal_cells
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.refinement import Refined, Run, refine
from graphon_mv.limit.request import Request

#: Refinement gives up after this many further tapes, or at one that would take minutes to replay.
_MOST_ROUNDS, _MOST_STEPS = 9, 100_000
#: The number of steps is forecast from the last this many.
_LOOK_EVERY = 500
#: A flat density needs 8 modes, but its perturbations do not get by with so few. The first run
#: keeps twice this many, the next three times, and so on.
_KEPT_MODES = 8
#: A coefficient has jumped if it changes this many times faster than in the steps on both sides,
#: and by this share of its size. On smooth problems the first ratio stays below 3.
_ABRUPT, _NOTICEABLE = 30, 1e-4


class Tape(NamedTuple):
    """Step k leads from ``times[k]`` to ``times[k + 1]``, on ``bases[k]``."""

    #: The state at 0, with one row for each cell.
    start: Tensor
    times: list[float]
    bases: list[Basis]
    accuracy: float
    #: How many coarser runs came before.
    level: int
    #: A step that is short enough for a rough state.
    shortest: float

    def graded(self, saved: Array) -> "Tape":
        """The same tape, with steps that shrink towards each ``saved`` time, where u is rough."""
        times, bases = [0.0], []
        for end, basis in zip(self.times[1:], self.bases, strict=True):
            ends, horizon = [end], saved[np.searchsorted(saved, end)]
            shortest = min(self.shortest, (end - times[-1]) / 3)
            while ends:
                if ends[-1] - times[-1] > max(shortest, (horizon - ends[-1]) / (self.level + 0.99)):
                    ends.append((times[-1] + ends[-1]) / 2)
                else:
                    times.append(ends.pop())
                    bases.append(basis)
        return self._replace(times=times, bases=bases)

    def split(self, pieces: int) -> "Tape":
        """The same tape, with each step in equal pieces."""
        times = [a + (b - a) * k / pieces for a, b in pairwise(self.times) for k in range(pieces)]
        bases = [basis for basis in self.bases for _ in range(pieces)]
        return self._replace(times=[*times, self.times[-1]], bases=bases)


class Tapes:
    """The ``solution`` of the engine on ``field``, and ever finer tapes of it."""

    def __init__(self, field: MeanField, request: Request) -> None:
        self._runs: dict[int, _Recorder] = {}
        self.classes, self._run = prepared(field, request, self._recorder)
        self._watches = bool(field.problem.coefficients) or needs_equal_cells(
            field.problem, request
        )
        accuracy = first_accuracy(request)
        self.solution = to_tolerance(self.classes, self._run, request.tolerance, accuracy).fine
        self._level = max(self._runs)
        if self._runs[self._level].time < request.times[-1]:
            raise _without_density()
        self._runs[self._level].refuse_jumps()

    def refined(
        self, answer: Callable[[Tape], Run], gap: Callable[[Run, Run], float], tolerance: float
    ) -> Refined[Run]:
        """The ``answer`` from the engine's last two tapes, and from finer ones until two agree.

        The engine's steps suit the solution, but not always its perturbations: at rest they can
        have any length. So each further tape also has its steps halved once more.
        """

        def finer(state: Refined[Run]) -> Run | None:
            rounds, level = len(state.errors), self._level + len(state.errors)
            if level not in self._runs:
                last = self._runs[level - 1]
                if rounds > _MOST_ROUNDS or last.steps * 2**rounds > _MOST_STEPS:
                    return None
                # Once the halving has taken over, finer runs serve only for their further modes.
                accuracy = max(last.accuracy / (8 if rounds < 3 else 1), 1e-13)
                shaken(self.classes, 1, partial(self._run, accuracy, level))
            return answer(self._runs[level].tape().split(2**rounds))

        runs = refine(answer(self._runs[self._level - 1].tape()), finer, gap, tolerance)
        if not runs.converged:
            raise EngineLimitError(
                f"Ever finer linearised runs still differ by {runs.errors[-1]:.2g}: "
                "the problem is too rough or too stiff, or passes an unstable state.",
                "Loosen tolerance, or ask for earlier times.",
            )
        return runs

    def _recorder(self, *arguments: Any, **named: Any) -> Galerkin:
        if named["start"] is not None:
            raise _without_density()
        run = _Recorder(self._watches, *arguments, **named)
        self._runs[run.level] = run
        return run


def require_evolution(call: Call, user: str) -> None:
    """Refuse, in the name of ``user``, a call in which there is no density to follow."""
    if call.problem.diffusion.is_zero:
        raise ValueError(f"{user} needs a density, but sigma is 0. Give the problem some noise.")
    require_later_time(call.request.times)


def _without_density() -> EngineLimitError:
    return EngineLimitError(
        "The linearised equation needs a density at all times, but for a while sigma is 0, or "
        "negligible beside a penalty that initial violates.",
        "Keep sigma positive, and start where the penalty is small.",
    )


class _Recorder(Galerkin):
    """A run that notes its steps. They are all explicit, since only those are replayed."""

    def __init__(self, watches: bool, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._watches, self._first = watches, (self.density, self.basis)
        self._starts: list[float] = []
        self._bases: list[Basis] = []
        #: For each step and kind of coefficient, its change as a share of its size.
        self._changes: list[list[float]] = []

    def cost(self, implicit: bool) -> float:
        return math.inf if implicit else super().cost(False)

    def accept(self, step: float) -> bool:
        basis, before, after = self.basis, self._now, self._next
        if basis.modes <= _KEPT_MODES * (self.level + 2):
            self._next_tails = *self._next_tails[:2], math.inf  # As if no mode could be spared.
        if is_kept := super().accept(step):
            self._starts.append(self.time)
            self._bases.append(basis)
            self._refuse_stiffness()
            if self._watches:
                self._changes.append(list(map(_change, *map(_coefficients, (before, after)))))
        return is_kept

    def tape(self) -> Tape:
        """What has been noted."""
        density = self._bases[0].adopt(*self._first)[self.classes.of_cell]
        start = torch.nn.functional.pad(density, (0, 2))
        shortest = self.accuracy**0.4 / 4 / self.rate if self.rate else math.inf
        times = [*self._starts, self.time]
        return Tape(start, times, self._bases, self.accuracy, self.level, shortest)

    def _refuse_stiffness(self) -> None:
        if len(self._starts) % _LOOK_EVERY:
            return
        covered = self.time - self._starts[-_LOOK_EVERY]
        # While steps still grow with t, they say nothing of what is left.
        if 2 * covered < self.time and _LOOK_EVERY * self.horizon > covered * _MOST_STEPS / 2:
            raise EngineLimitError(
                f"The linearised equation takes explicit steps, and at t = {self.time:.3g} they "
                f"are {covered / _LOOK_EVERY:.1g} long: too many to reach t = {self.horizon:g}.",
                "Weaken a stiff penalty, or ask for earlier times.",
            )

    def refuse_jumps(self) -> None:
        """A perturbation moves the time of a jump that Γ sets off, and autograd would miss that."""
        if not self._changes:
            return
        changes = np.array(self._changes)
        speeds = changes / np.diff([*self._starts, self.time])[:, None]
        is_abrupt = speeds[1:-1] > _ABRUPT * np.maximum(speeds[:-2], speeds[2:])
        if len(found := np.argwhere(is_abrupt & (changes[1:-1] > _NOTICEABLE))):
            raise EngineLimitError(
                f"The drift or sigma jumps as gamma passes a threshold, at "
                f"t = {self._starts[found[0, 0] + 1]:.4g}, so the equation cannot be linearised.",
                "Smooth the jump, as with torch.sigmoid.",
            )


def _coefficients(point: Point) -> list[Tensor]:
    nodal = (point.values.drift, point.values.diffusion) if point.values else ()
    return [point.partials, point.diffusion, *(each for each in nodal if each is not None)]


def _change(before: Tensor, after: Tensor) -> float:
    # The floor is for a force that is 0 but for rounding.
    return float((after - before).abs().max() / (after.abs() + before.abs()).max().clamp(min=1e-6))
