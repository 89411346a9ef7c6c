"""Judging a step where it lands: was the drift, there and on the way, what the step assumed?

A run and its halved twin can both leap over a state at rest, and then they agree. So each step
has to pass on its own evidence. This only keeps a run on the right path: its accuracy comes from
halving the steps.
"""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.particles.system import ParticleSystem, Step
from graphon_mv.native.compiling import interpreted_at_first

#: How far a wrong assumption may carry the particles in one step, as a share of the box's width.
#: Two halvings divide an error of first order by 4, which brings this to the default tolerance.
_SLIP = 4e-3
#: The mean field is looked at this often along a long move, as a share of the box's width. To be
#: stopped on the way, the move would have to lose its whole length, which is 4 times `_SLIP`.
_SPACING = 1 / 64
#: Particles of a cell at which a user's functions are compared along Γ's move.
_TYPICAL = 4


class Landing:
    """The judge of one run's steps."""

    def __init__(self, system: ParticleSystem) -> None:
        self._system, self._table, problem = system, system.setup.table, system.field.problem
        self._width, self._root_particles = problem.width, math.sqrt(system.shape[2])
        self._functions = [each.name for each in problem.coefficients if not each.is_local]
        diffusion = problem.diffusion
        self._sigma_reads_gamma = diffusion.depends_on_time and not (
            diffusion.depends_on_entry or system.schedule.is_tabulated
        )
        #: The largest |φₖ′| at the particles, which turns an error in DₖF into one in the drift.
        self._slopes = np.ones(1)
        #: The largest change of Γ in the step that was judged last.
        self.move = 0.0

    def error_ratio(self, step: Step, sigma: float) -> float:
        """The step's worst error over what is allowed, or NaN. ``sigma`` is its largest σ."""
        system, dt, slip = self._system, step.assumed.dt, _SLIP * self._width
        noise = sigma * math.sqrt(dt)
        # Few particles make Γ jitter, and no shorter step would cure that.
        jitter = 2 * noise / self._root_particles
        moments = _on_host(step.moments), _on_host(system.moments)
        partials = _on_host(step.partials), _on_host(system.partials)
        assumed, ratio = _on_host(step.assumed.partials), 0.0
        if self._table is not None and step.way is not None:
            ratio, self._slopes = self._table.examine(assumed[:, 0], _on_host(step.way), dt, _SLIP)
        defect = _defect(assumed, *partials, 0.5, self._slopes)
        self.move = _largest_move(*moments)
        if not math.isfinite(ratio + defect + self.move):
            return math.nan
        if step.is_solved is not None:
            # A chord leaves the surface that a stiff penalty holds, so moves stay short instead.
            ratio = max(ratio, self.move / (2 * _SPACING * self._width + jitter))
            ratio = ratio if step.is_solved else max(ratio, 4)
        elif self.move > _SPACING * self._width + jitter:
            defect = max(defect, self._defect_on_the_way(step, partials))
        error = defect * dt
        if self._sigma_reads_gamma:
            # Taking σ at mid-step cancels a smooth change, and at worst leaves half of a jump.
            error = max(error, self._change_of_sigma(step) * math.sqrt(dt) / 4)
        if self._functions and self.move > slip + jitter:  # A shorter move can hide no more.
            error = np.max([error, *(self._error_of(name, step) for name in self._functions)])
        return max(ratio, error / (slip + jitter))

    def _defect_on_the_way(self, step: Step, partials: tuple[Array, Array]) -> float:
        """How far the mean field strays from the chord between the step's ends, in one replica."""
        system, parts = self._system, math.ceil(self.move / (_SPACING * self._width))
        start, end, defects = step.moments[:, 0], system.moments[:, 0], []
        for share in np.arange(1, parts) / parts:
            found = _on_host(system.field.partials(start.lerp(end, share)))
            defects.append(_defect(found[:, None], *partials, share, self._slopes))
        return float(np.max(defects))

    def _error_of(self, name: str, step: Step) -> float:
        """How far a user's function, as it varies along Γ's move, may have misled a particle."""
        system, frozen = self._system, step.assumed
        parts = max(math.ceil(self.move / (_SPACING * self._width)), 2)
        shares = torch.linspace(0, 1, parts + 1, dtype=torch.float64, device=system.field.device)
        gammas = step.moments[0, 0].lerp(system.moments[0, 0], shares[:, None])
        read = system.field.added_drift if name == "drift" else system.field.sigma_at
        gammas = torch.cat([gammas, frozen.gamma[:1]])  # The step took the last for the middle.
        values = _on_host(read(frozen.time, system.typical(_TYPICAL), gammas))
        places = np.append(_on_host(shares), 0.5)[:, None, None]
        chord = values[0] + places * (values[-2] - values[0])
        return np.abs(values - chord).max() * (frozen.dt if name == "drift" else frozen.dt**0.5 / 2)

    def _change_of_sigma(self, step: Step) -> float:
        system = self._system
        gammas = torch.stack([step.moments[0, 0], system.moments[0, 0]])
        before, after = system.field.sigma(step.assumed.time, gammas)
        return float(before.dist(after, math.inf))


def _on_host(x: Tensor) -> Array:
    return x.cpu().numpy()


# These two run at every step, where torch's own overhead would be a quarter of a small step's time.


@interpreted_at_first
def _defect(found: Array, start: Array, end: Array, share: float, slopes: Array) -> float:
    """The largest Σₖ |φₖ′|·|``found`` - chord|, for the chord of DₖF from ``start`` to ``end``."""
    worst = 0.0
    for replica in range(found.shape[1]):
        for cell in range(found.shape[2]):
            total = 0.0
            for k in range(len(slopes)):
                chord = (1 - share) * start[k, replica, cell] + share * end[k, replica, cell]
                total += slopes[k] * abs(found[k, replica, cell] - chord)
            if not total < math.inf:
                return math.inf
            worst = max(worst, total)
    return worst


@interpreted_at_first
def _largest_move(start: Array, end: Array) -> float:
    """The largest change of Γ between two sets of moments."""
    worst = 0.0
    for replica in range(start.shape[1]):
        for cell in range(start.shape[2]):
            move = abs(end[0, replica, cell] - start[0, replica, cell])
            if not move < math.inf:
                return math.inf
            worst = max(worst, move)
    return worst
