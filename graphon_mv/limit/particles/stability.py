"""Stability in a particle run: of its steps, and of the state that it follows."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.errors import UnstableStateError
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.limit.pieces import SLIVER
from graphon_mv.stepping.particle_loop import VARIANCE

#: Extrapolating the mean field is stable while its stiffness times dt is under 1.
_STABLE = 0.8
#: Particles of a cell that stand for its law in the stiffness.
_TYPICAL = 8
#: One for each of a few penalties, and enough more to find the extremes of the other rates.
_ARNOLDI_ITERATIONS = 10


class StableStep:
    """The longest step that the mean field allows. Its power iteration goes on between calls."""

    def __init__(self, system: ParticleSystem) -> None:
        self._system = system
        direction = np.random.default_rng(0).uniform(0, 1, (system.shape[1], 1))
        self._direction = system.moments.new_tensor(direction)

    def explicit(self, iterations: int) -> float:
        """For extrapolated forces, at the present state of the first replica."""
        linearised, typical = self._linearised(self._forces, exact=False)
        rate, self._direction = linearised.stiffness(typical, self._direction, iterations)
        return _STABLE / rate if rate else math.inf

    def implicit(self, explicit: float | None = None) -> float:
        """For implicit steps. They are always stable, so a long one would damp a growing mode.

        The fastest growth is the largest Ritz value from Arnoldi's iteration. Given the
        ``explicit`` step, the result is 0 unless this finer difference finds the same stiffness.
        Otherwise that came from a kink, where Newton's method has nothing to hold on to.
        """
        linearised, typical = self._linearised(self._forces, exact=True)
        shape = len(typical), typical.shape[1] if self._system.field.entrywise else 1
        vector = np.random.default_rng(0).normal(size=math.prod(shape))
        basis, images = np.empty((0, len(vector))), []
        while len(basis) < _ARNOLDI_ITERATIONS:
            size = np.linalg.norm(vector)
            for _ in range(2):  # Stiffness leaves too much rounding for one pass.
                vector = vector - (basis @ vector) @ basis
            if not np.linalg.norm(vector) > 1e-12 * size:
                break
            basis = np.vstack([basis, vector / np.linalg.norm(vector)])
            direction = typical.new_tensor(basis[-1]).view(shape)
            rate, image = linearised.stiffness(typical, direction, 1)
            images.append(vector := rate * image.cpu().numpy().ravel())
        rates = np.linalg.eigvals(basis @ np.transpose(images)).real
        if explicit is not None and not 1 / 2 < -rates.min() * explicit / _STABLE < 2:
            return 0.0
        rate = rates.max()
        if not self._system.field.drift.is_gradient:  # A user's drift stays explicit.
            linearised = self._linearised(self._added_forces, exact=False)[0]
            rate = max(rate, linearised.stiffness(typical, self._direction, 4)[0])
        return float(_STABLE / rate) if rate > 0 else math.inf

    def _forces(self, moments: Tensor) -> Tensor:
        partials = self._system.field.partials(moments)
        return (
            partials
            if self._system.field.drift.is_gradient
            else partials + self._added_forces(moments)
        )

    def _added_forces(self, moments: Tensor) -> Tensor:
        """A user's drift at typical entries, as if it were part of DF for the identity."""
        system, forces = self._system, torch.zeros_like(moments)
        gamma = moments[0].clamp(*system.field.problem.box)
        time = system.time * (1 + 8 * SLIVER)  # It is past a break, if on one.
        forces[0] = -system.field.added_drift(time, system.typical(_TYPICAL), gamma).mean(-1)
        return forces

    def _linearised(
        self, forces: Callable[[Tensor], Tensor], exact: bool
    ) -> tuple[Linearisation, Tensor]:
        system = self._system
        moments, typical = system.moments[:, 0], system.typical(_TYPICAL)
        return Linearisation(system.field.problem, forces, moments, exact=exact), typical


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
