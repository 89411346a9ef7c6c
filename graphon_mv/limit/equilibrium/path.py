"""Follow the limit from its start until nothing is left to decide."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.stepper import Stepper
from graphon_mv.limit.equilibrium.barriers import barrier_tops, split_at_barriers
from graphon_mv.limit.equilibrium.descent import descend
from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily, peclet
from graphon_mv.limit.fokker_planck.fields import law_of
from graphon_mv.limit.fokker_planck.galerkin import Galerkin

#: The path is followed until it is this near a stable state, as a share of the box's width.
_NEAR = 0.01
#: A path that barely moves after this many steps is left to a descent of the free energy.
_PATIENCE = 2000
#: A path behind a barrier is left at once if it moves less than this while its time grows by 30%.
_STALLED = 2e-4
#: A horizon that no path reaches. Unlike infinity, it may be multiplied by a speed of 0.
_FOREVER = 1e100


class End(NamedTuple):
    """Where a path was left."""

    moments: Tensor
    #: Values and weights of atoms; None if the path was seen to close in on ``moments``.
    law: tuple[Tensor, Tensor] | None = None
    #: The typical Péclet number where the path ignored the noise; infinite if it never did.
    peclet: float = math.inf
    #: Whether it met no choice: wherever it was slow, it was headed for the same stable state.
    is_clear: bool = False


def follow(
    classes: CellClasses, diffusion: float, accuracy: float, level: int, limit: float
) -> End:
    """By the gradient flow while the Péclet number is above ``limit``, then by Fokker-Planck."""
    flow, numbers, is_tried = Flow(classes, accuracy, level), list[float](), False
    moments = classes.moments(flow.values, flow.weights)
    forces = classes.partials(moments)
    if classes.field.entrywise and peclet(classes, forces, diffusion) > limit:
        family = GibbsFamily(classes, diffusion, forces, 0)
        atoms = split_at_barriers(family, family.law(forces.T), flow.values, flow.weights)
        flow = Flow(classes, accuracy, level, start=atoms)
    for _ in _until_slow(flow):
        moments = classes.moments(flow.values, flow.weights)
        number = peclet(classes, classes.partials(moments), diffusion)
        if number <= limit and not is_tried:
            is_tried = True
            with suppress(TooLittleNoiseError):
                start = flow.values, flow.weights
                solver = Galerkin(classes, accuracy, level, _FOREVER, start=start)
                solver.rate = max(solver.rate, flow.rate)
                if end := _close_in(solver, diffusion, 3 * limit):
                    if 2 * diffusion * flow.time < accuracy * classes.problem.width**2:
                        numbers = [math.inf]  # The noise had no time to act.
                    is_clear = end.is_clear and not flow.time
                    return end._replace(peclet=statistics.median(numbers), is_clear=is_clear)
        numbers.append(max(number, limit))
    return End(moments, (flow.values, flow.weights), statistics.median(numbers))


def _checkpoints(stepper: Stepper) -> Iterator[float]:
    """Advance by times that grow geometrically until rest, giving how far each move went."""
    while stepper.rate:
        before = stepper.position()
        list(stepper.visit(np.array([1.3 * stepper.time + 0.5 / stepper.rate]), "To rest"))
        moved = float((stepper.position() - before).abs().max())
        yield moved
        if moved < 1e-13 or (stepper.steps > _PATIENCE and moved < _NEAR / 10):
            return


def _until_slow(flow: Flow) -> Iterator[None]:
    """Stop at the start and at each checkpoint, until moves are a billionth of the largest."""
    largest = 0.0
    yield
    for moved in _checkpoints(flow):
        yield
        if moved <= 1e-9 * (largest := max(largest, moved)):
            return


def _close_in(solver: Galerkin, diffusion: float, most_peclet: float) -> End | None:
    """Follow the density until it is near a stable state, and has halved its distance to it.

    Gives None if the drift outgrows the noise on the way.
    """
    classes, width = solver.classes, solver.classes.problem.width
    target, first_distance, first_step = None, math.inf, 0
    before, targets = solver.moments, 0
    for change in _checkpoints(solver):
        moments = solver.moments
        forces = classes.partials(moments)
        if peclet(classes, forces, diffusion) > most_peclet:
            return None
        moved, before = (moments[0] - before[0]).abs().max(), moments
        if moved > 3 * _NEAR * width:
            continue
        family = GibbsFamily(classes, diffusion, forces, 0)
        if change < _STALLED and barrier_tops(family, family.law(forces.T)):
            break
        law = descend(family, family.nearest(moments), cautious=True)
        if law is None:
            target, targets = None, targets + 1
            continue
        distance = float((law.moments[:, 0] - moments[0]).abs().max()) / width
        if target is None or (law.moments[:, 0] - target).abs().max() > 1e-4 * width:
            target, first_distance, first_step = law.moments[:, 0], distance, solver.steps
            targets += 1
        elif distance < min(_NEAR, first_distance / 2 + solver.accuracy) and (
            _has_spread(solver, law) or solver.steps > first_step + _PATIENCE / 20
        ):
            return End(law.moments.T, is_clear=targets == 1)
    return End(solver.moments, law_of(solver, 128))


def _has_spread(solver: Galerkin, law: Gibbs) -> bool:
    """Whether the density is near the law in its variance too: Γ can pause while it spreads."""
    mean, square = solver.position().T
    variance = law.covariance[:, 0, 0] / solver.radius**2
    return bool(((square - mean**2 - variance).abs() < 0.1 * variance + solver.accuracy).all())
