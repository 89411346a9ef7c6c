"""The parts of a run that polynomials cannot follow, and that the gradient flow takes over.

One is any interval on which σ is 0. The other is the fast *transient* in which a stiff penalty
moves a start that violates it: the Péclet number is then huge, but for so short a time that the
noise can be added afterwards.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.flow import Flow, atoms_for
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.fokker_planck.boundary_layers import peclet_limit, speed_of, squeeze_of
from graphon_mv.limit.fokker_planck.equation import diffusion_at
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule


class Transient(NamedTuple):
    """How one run takes the transient."""

    duration: float
    #: The error allowed to a step, which keeps the penalty's force on that error moderate.
    accuracy: float
    #: How far off the walls the atoms start.
    inset: float


class Phases:
    """The horizon of a call, cut into intervals."""

    def __init__(self, classes: CellClasses, request: Request) -> None:
        self._classes, self._times = classes, request.times
        #: What the coefficients do in time, unless they cannot change.
        self.schedule: Schedule | None = None
        self._first_break = float(self._times[self._times > 0].min(initial=self._times[-1]))
        field, horizon = classes.field, float(self._times[-1])
        edges = np.array([0, horizon])
        if horizon and (field.problem.diffusion.depends_on_time or field.drift.depends_on_time):
            self.schedule = Schedule.of(field, request)
            gamma = classes.on_cells(classes.moments(*classes.atoms(16, 1e-3))[0])
            self._first_break = min(self._first_break, self.schedule.next_break(field, 0, gamma))
            edges = np.array([0, *np.ravel(self.schedule.silences()), horizon])
            # A jump is located only to rounding, so one at a saved time is moved onto it.
            nearest = self._times[np.abs(edges[:, None] - self._times).argmin(axis=1)]
            edges = np.where(np.abs(nearest - edges) <= 1e-12 * edges, nearest, edges)
        intervals = [
            (a, b, k % 2 == 1) for k, (a, b) in enumerate(pairwise(edges.tolist())) if a < b
        ]
        self._intervals = intervals or [(0.0, 0.0, True)]

    def at(self, level: int) -> list[tuple[float, float, bool]]:
        """The intervals that follow the transient: their ends, and whether σ is 0 on them."""
        (_, end, is_silent), *later = self._intervals
        transient = self.transient(level)
        return [(transient.duration if transient else 0.0, end, is_silent), *later]

    def transient(self, level: int) -> Transient | None:
        """The transient of a run, if there is one.

        Adding the noise afterwards is exact away from the walls. At a wall it errs in proportion
        to the duration, and by the layer σ²/2|b|. Every second run doubles the first error and
        mends the second, so both show in the gap between runs.
        """
        if (transient := self._transient) is None:
            return None
        if level % 2:
            return transient._replace(inset=0)
        return transient._replace(duration=2 * transient.duration)

    @cached_property
    def _transient(self) -> Transient | None:
        classes, radius = self._classes, self._classes.problem.width / 2
        values, weights, forces = classes.at_start()
        atoms = values, weights
        speed, limit = speed_of(classes, forces, *atoms), peclet_limit(classes)
        diffusion = float(diffusion_at(classes, 0, forces.moments[0]).min())
        if not 0 < limit * diffusion < speed or not self._first_break:
            return None
        # From a thousandth of the time to cross the box to several crossings.
        times = 2.0 ** np.arange(-9, 6) / speed
        times = times[2 * times < self._first_break]
        accuracy = max(10 * diffusion / speed, 1e-12)
        flow, before = Flow(classes, min(accuracy, 1e-4), 0, start=atoms), 0.0
        for t in times.tolist():
            values, pushed = flow.values, flow.local_times
            list(flow.visit(np.array([t]), "Gradient flow"))
            moved = ((flow.values - values).abs() * flow.weights).sum(dim=1)
            lasting = float((moved + (flow.local_times - pushed).sum(dim=0)).max()) / (t - before)
            if lasting / radius < min(max(speed / 100, 100 * diffusion), limit * diffusion / 4):
                # A drift that depends on X must not have had the time to act on the noise.
                is_brief = t * squeeze_of(classes, flow.forces) < 0.025
                return Transient(t, accuracy, radius * diffusion / speed) if is_brief else None
            before = t
        return None


def cross_transient(
    classes: CellClasses, transient: Transient, accuracy: float, level: int, budget: Budget
) -> tuple[tuple[Tensor, Tensor], Tensor, int]:
    """The atoms after the transient, their local times, and the steps that it took."""
    (lo, hi), (values, weights) = (
        classes.problem.box,
        classes.atoms(atoms_for(accuracy / 10), accuracy),
    )
    start = values.clamp(lo + transient.inset, hi - transient.inset), weights
    flow = Flow(classes, min(accuracy / 100, transient.accuracy), level, start=start, budget=budget)
    list(flow.visit(np.array([transient.duration]), "Gradient flow"))
    # Each atom becomes two, with the variance of the noise. One that a wall holds has felt none.
    values, duration = flow.values, transient.duration
    noise = classes.sigma_at(duration / 2, values, flow.forces.moments[0]) * duration**0.5
    spread = torch.minimum(values - lo, hi - values).minimum(noise)
    law = torch.cat([values - spread, values + spread], dim=1), weights.repeat(1, 2) / 2
    return law, flow.local_times, flow.steps
