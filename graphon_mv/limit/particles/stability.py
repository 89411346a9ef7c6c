"""Stability in a particle run: of its steps, and of the state that it follows."""

import math

import numpy as np

from graphon_mv.errors import UnstableStateError
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.stepping.particle_loop import VARIANCE

#: Extrapolating the mean field is stable while its stiffness times dt is under 1.
_STABLE = 0.8
#: Particles of a cell that stand for its law in the stiffness.
_TYPICAL = 8


class StableStep:
    """The longest stable step, by a power iteration that goes on from one call to the next."""

    def __init__(self, system: ParticleSystem) -> None:
        self._system = system
        direction = np.random.default_rng(0).uniform(0, 1, (system.shape[1], 1))
        self._direction = system.moments.new_tensor(direction)

    def __call__(self, iterations: int) -> float:
        """At the present state of the first replica."""
        system, field = self._system, self._system.field
        _, cells, particles = system.shape
        typical = system.values[:cells, :: -(-particles // _TYPICAL)].double()
        linearised = Linearisation(field.problem, field.partials, system.moments[:, 0])
        rate, self._direction = linearised.stiffness(typical, self._direction, iterations)
        return _STABLE / rate if rate else math.inf


def refuse_split_replicas(system: ParticleSystem) -> None:
    """Stop if replicas are much further apart than their sampling noise explains."""
    replicas, _, particles = system.shape
    # Too few particles cannot show their own variance, so theirs is noise by any measure.
    if replicas == 1 or particles < 16:
        return
    gamma = system.moments[0]
    spread = float((gamma - gamma.mean(0)).square_().sum(0).max() / (replicas - 1)) ** 0.5
    if spread < 0.05 * system.field.problem.width:
        return
    if spread > 6 * math.sqrt(float(system.statistic(VARIANCE).max()) / particles):
        raise UnstableStateError(
            f"The replicas split by t = {system.time:g}, {spread:.2g} apart with {particles:,} "
            "particles: Γ is near an unstable state, where sampling noise picks the branch, so "
            "their mean is not Γ.",
            "Ask for earlier times, break the start's symmetry, or use solve_limit, which avoids "
            "sampling where it can. A block start stays symmetric if you leave out resolution.",
        )
