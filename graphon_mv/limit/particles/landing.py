"""Judging a step where it lands: was the drift, there and on the way, what the step assumed?

A run and its halved twin can both leap over a state at rest, and then they agree. So each step
has to pass on its own evidence. This only keeps a run on the right path: its accuracy comes from
halving the steps.
"""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.system import ParticleSystem, Step

#: How far a wrong assumption may carry the particles in one step, as a share of the box's width.
#: Two halvings divide an error of first order by 4, which brings this to the default tolerance.
_SLIP = 4e-3
#: The mean field is looked at this often along a long move, as a share of the box's width. To be
#: stopped on the way, the move would have to lose its whole length, which is 4 times `_SLIP`.
_SPACING = 1 / 64
#: The most particles of a cell whose ways are examined. They are spread over the start's law.
_WITNESSES = 512


class Landing:
    """The judge of one run's steps."""

    def __init__(self, system: ParticleSystem, table: SlopeTable | None) -> None:
        self._system, self._table = system, table
        self._width, self._root_particles = system.field.problem.width, math.sqrt(system.shape[2])
        self._witnesses = np.s_[: system.shape[1], :: -(-system.shape[2] // _WITNESSES)]
        self._sigma_reads_gamma = (
            system.field.problem.diffusion.depends_on_time and not system.schedule.is_tabulated
        )
        #: The largest change of Γ in the step that was judged last.
        self.move = 0.0

    def error_ratio(self, step: Step, sigma: float) -> float:
        """The step's worst error over what is allowed, or NaN. ``sigma`` is its largest σ."""
        system, dt, slip = self._system, step.dt, _SLIP * self._width
        noise = sigma * math.sqrt(dt)
        # Few particles make Γ jitter, and no shorter step would cure that.
        jitter = 2 * noise / self._root_particles
        ratio, sizes = 0.0, None
        if self._table is None:
            self.move = float(system.moments.dist(step.moments, math.inf))
        else:
            assert step.prediction is not None
            self.move = float(system.moments[0].dist(step.moments[0], math.inf))
            way = [x[self._witnesses] for x in (*step.prediction, system.values)]
            ratio, slopes = self._table.examine(step.assumed[:, 0], way, dt, noise + slip)
            sizes = step.assumed.new_tensor(slopes).view(-1, 1, 1)
        defect = _drift_gap(step.assumed, step.partials.lerp(system.partials, 0.5), sizes)
        if not math.isfinite(ratio + defect + self.move):
            return math.nan
        if self.move > _SPACING * self._width + jitter:
            defect = max(defect, self._defect_on_the_way(step, sizes))
        error = defect * dt
        if self._sigma_reads_gamma:
            # σ was taken at mid-step, where it is right to first order unless Γ made it jump.
            error = max(error, self._change_of_sigma(step) * math.sqrt(dt) / 4)
        return max(ratio, error / (slip + jitter))

    def _defect_on_the_way(self, step: Step, sizes: Tensor | None) -> float:
        """How far the mean field strays from the chord between the step's ends, in one replica."""
        system, parts = self._system, math.ceil(self.move / (_SPACING * self._width))
        ends = (step.moments, system.moments), (step.partials, system.partials)
        defects = []
        for share in np.arange(1, parts) / parts:
            moments, chord = (before[:, 0].lerp(after[:, 0], share) for before, after in ends)
            found = system.field.partials(moments)
            defects.append(_drift_gap(found[:, None], chord[:, None], sizes))
        return float(np.nan_to_num(defects, nan=math.inf).max())

    def _change_of_sigma(self, step: Step) -> float:
        system = self._system
        gammas = torch.stack([step.moments[0, 0], system.moments[0, 0]])
        before, after = system.field.sigma(system.time - step.dt / 2, gammas)
        return float(before.dist(after, math.inf))


def _drift_gap(first: Tensor, second: Tensor, sizes: Tensor | None) -> float:
    """A bound on how far two sets of DₖF set the drift apart, given the ``sizes`` of the φₖ′."""
    if sizes is None:
        return float(first.dist(second, math.inf))
    return float((first - second).abs_().mul_(sizes).sum(0).max())
