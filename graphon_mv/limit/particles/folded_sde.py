"""The particle system as an SDE without walls, which stock torchsde can integrate.

If dY = b(X)·fold′(Y) dt + σ(X) dB on the line, then X = fold(Y) is the reflected process. This
shares no wall rule, noise or time stepping with the compiled loop, so it is a check on it.

A fold would throw a path back from a wall on which σ vanishes, however short the steps are. There
X stops at the wall instead, and Y goes past it until the drift brings it back (full truncation).
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Seed
from graphon_mv.errors import RefusalError, UndefinedError
from graphon_mv.limit.labels.averaging import start_on
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.start import stratified_start
from graphon_mv.limit.particles.system import ParticleSystem, Setup, Step
from graphon_mv.problem import Problem, require_problem
from graphon_mv.stepping.particle_step import summarise
from graphon_mv.stepping.walls import VANISHING
from graphon_mv.tensors import plain_torch

#: `as_sde` has no horizon, so it looks at these times for walls on which σ vanishes.
_TIMES = 0, 0.013, 0.37, 1.3, 11


class FoldedSDE:
    """An Itô SDE with diagonal noise for ``torchsde.sdeint``.

    Its state has one row for each cell i ≤ j (of each replica), and one column for each particle.

    Attributes
    ----------
    y0 : float64 tensor
        The start.
    """

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, field: MeanField, y0: Tensor, times: Sequence[float] = _TIMES) -> None:
        self._field, self.y0 = field, y0
        self._bounds = _bounds_of_y(field, y0, times)

    def f(self, t: Tensor | float, y: Tensor) -> Tensor:
        """The drift of Y."""
        field, (x, slope) = self._field, self._fold(y)
        entries = x.unflatten(0, (-1, field.cells.count))
        moments = torch.stack([feature(entries).mean(-1) for feature in field.features])
        drift = field.drift(field.unbuffered_partials(moments), entries)
        if not field.drift.is_gradient:
            drift = drift + field.added_drift(float(t), entries, moments[0])
        drift = drift.flatten(0, 1).to(y.dtype)
        if self._bounds is None:
            return drift * slope
        past, inwards = self.excess(y).sign(), (sum(field.problem.box) / 2 - x).sign()
        return torch.where(past == 0, drift * slope, -past * (inwards * drift).relu()).to(y.dtype)

    def g(self, t: Tensor | float, y: Tensor) -> Tensor:
        """The noise level of Y."""
        field = self._field
        # A constant σ needs only Γ's shape, which one column gives.
        x = self.values(y if field.problem.diffusion.depends_on_time else y[:, :1])
        x = x.unflatten(0, (-1, field.cells.count))
        level = field.sigma_at(float(t), x, x.mean(-1)).to(y.dtype).flatten(0, 1).expand_as(y)
        if self._bounds is None:
            return level
        is_past = self.excess(y) != 0
        if (level * is_past).max() > VANISHING**0.5 * level.max():
            raise RefusalError(
                f"sigma vanishes on a wall at first, but not at t = {float(t):g}, which one fold "
                "of the line cannot follow.",
                "Use simulate_limit.",
            )
        return level.masked_fill(is_past, 0)

    def values(self, ys: Tensor) -> Tensor:
        """X = fold(Y), in the shape of ``ys``."""
        return self._fold(ys)[0]

    def excess(self, y: Tensor) -> Tensor:
        """How far Y is past a wall on which σ vanishes."""
        return torch.zeros_like(y) if self._bounds is None else y - y.clamp(*self._bounds)

    def gamma(self, ys: Tensor) -> Tensor:
        """Γ, of shape (time, m, m), from what ``torchsde.sdeint`` returns."""
        return self.values(ys).mean(-1)[..., self._field.cells.index]

    def _fold(self, y: Tensor) -> tuple[Tensor, Tensor]:
        lo, hi = self._field.problem.box
        bounded = y.double() if self._bounds is None else y.double().clamp(*self._bounds)
        period, height = 2 * (hi - lo), bounded - lo
        sawtooth = height - period * (height / period).round()
        return (lo + sawtooth.abs()).clamp(lo, hi), y.new_ones(()).copysign(sawtooth.to(y.dtype))


def _bounds_of_y(
    field: MeanField, y0: Tensor, times: Sequence[float]
) -> tuple[Tensor, Tensor] | None:
    """For each row, the nearest images on the line of a wall on which σ vanishes, if any does."""
    if not field.problem.diffusion.depends_on_entry:
        return None
    (lo, hi), gamma = field.problem.box, y0.mean(-1).view(-1, field.cells.count)
    x, levels = field.to_box(y0.new_tensor([0, 0.3, 0.6, 1])), y0.new_zeros((len(y0), 4))
    for t in times:
        with suppress(UndefinedError):  # The run may end before σ does.
            levels = levels.maximum(field.sigma_at(t, x, gamma).flatten(0, 1))
    low, high = (levels[:, [k]] < VANISHING * levels.amax(1, keepdim=True) for k in (0, -1))
    if not (low | high).any():
        return None
    free = torch.full_like(levels[:, :1], math.inf)
    return (
        (-free).masked_fill(high, 2 * lo - hi).masked_fill(low, lo),
        free.masked_fill(low, 2 * hi - lo).masked_fill(high, hi),
    )


@plain_torch()
def as_sde(
    problem: Problem, *, resolution: int | None = None, particles: int = 1024, rng: Seed = None
) -> FoldedSDE:
    """The particle system of the limit, as an object for ``torchsde.sdeint``.

    Integrate it from ``sde.y0`` with ``method="euler"``, and read Γ with ``sde.gamma(ys)``.
    Choose a ``dt`` that divides the times, since torchsde interpolates between its steps.
    ``rng`` places the particles of a start that is a law; the noise is torchsde's.
    """
    cells = require_problem(problem).cells(resolution)
    shape = 1, cells.count, checks.count("particles", particles)
    request = f"resolution={cells.size} with particles={particles:,}"
    checks.require_memory(64 * cells.count * shape[2], request, "Lower one of them.")
    field = MeanField(problem, cells, start=start_on(problem, resolution))
    start = stratified_start(field, shape, np.random.default_rng(checks.seed_from(rng)))
    return FoldedSDE(field, torch.from_numpy(start).expand(shape)[0].contiguous())


class _OneStep(FoldedSDE):
    """The SDE over one step from ``y0``, with the time and an additive σ of ``frozen``."""

    def __init__(self, frozen: Frozen, y0: Tensor) -> None:
        super().__init__(frozen.field, y0, [frozen.time])
        self._frozen = frozen

    def f(self, t: Tensor | float, y: Tensor) -> Tensor:
        return super().f(self._frozen.time, y)

    def g(self, t: Tensor | float, y: Tensor) -> Tensor:
        if self._field.problem.diffusion.depends_on_entry:
            return super().g(self._frozen.time, y)
        return self._frozen.sigma.reshape(-1, 1).expand_as(y)


class FoldedSystem(ParticleSystem):
    """Replicas of the particle system, stepped by ``torchsde.sdeint`` with Euler's method."""

    has_local_times = has_implicit_steps = False
    most_particle_steps = 2e10

    def __init__(self, setup: Setup, particles: int, rng: np.random.Generator) -> None:
        super().__init__(setup, particles, rng)
        self._rng, self._excess = rng, self.particles.x.new_zeros(())

    def save(self) -> None:
        super().save()
        self._saved_excess = self._excess

    def restore(self) -> None:
        super().restore()
        self._excess = self._saved_excess

    def step_to(self, end: float, implicit: bool = False) -> Step:
        import torchsde

        # Y may start again from X at every step, since fold(Y) is a Markov process.
        x, frozen = self.particles.x, self.frozen_until(end, self.partials, self.moments[0])
        self._scan(frozen)
        sde, ts = _OneStep(frozen, self.field.to_box(x)), x.new_tensor([self.time, end])
        y = sde.y0 + self._excess
        bm = torchsde.BrownianInterval(
            self.time, end, y.shape, y.dtype, y.device, entropy=int(self._rng.integers(2**63))
        )
        # A dt past the end makes one exact step, where rounding could leave a sliver of a second.
        y = torchsde.sdeint(sde, y, ts, bm=bm, method="euler", dt=2 * frozen.dt)[-1]
        self.particles.x, way = self.to_unit(sde.values(y)), None
        # A path that has been folded moves the other way.
        self._excess = sde.excess(y).abs() * (self.particles.x - 0.5).sign()
        if self.setup.table is not None:
            ends = self.particles.x
            level = sde.g(end, sde.y0) * (frozen.dt**0.5 / self.field.problem.width)
            way = self._witnessed((x, ends, frozen.pull(ends) - frozen.pull(x), level, ends))
        summarise(self.particles.x, self.particles.summary)
        self.last = Step(self.moments, self.partials, frozen, way)
        self.time = end
        self._take_stock()
        return self.last
