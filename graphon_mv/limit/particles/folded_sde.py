"""The particle system as an SDE without walls, which stock torchsde can integrate.

If dY = b(X)·fold′(Y) dt + σ dB on the line, then X = fold(Y) is the reflected process. This
shares no wall rule, noise or time stepping with the compiled loop, so it is a check on it.
"""

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Seed
from graphon_mv.limit.labels.averaging import start_on
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.start import stratified_start
from graphon_mv.limit.particles.system import ParticleSystem, Setup, Step
from graphon_mv.limit.particles.trapezoid import Prediction
from graphon_mv.problem import Problem, require_problem
from graphon_mv.stepping.particle_step import summarise
from graphon_mv.tensors import plain_torch


class FoldedSDE:
    """An Itô SDE with diagonal noise for ``torchsde.sdeint``.

    Its state has one row for each cell i ≤ j (of each replica), and one column for each particle.

    Attributes
    ----------
    y0 : float64 tensor
        The start.
    """

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, field: MeanField, y0: Tensor) -> None:
        self._field, self.y0 = field, y0

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        """The drift of Y."""
        field, (x, slope) = self._field, self._fold(y)
        x = x.unflatten(0, (-1, field.cells.count))
        moments = torch.stack([feature(x).mean(-1) for feature in field.features])
        drift = field.drift(field.unbuffered_partials(moments), x)
        return drift.flatten(0, 1).to(y.dtype) * slope

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        """The noise level of Y."""
        # A constant σ needs only Γ's shape, which one column gives.
        sample = y if self._field.problem.diffusion.depends_on_time else y[:, :1]
        gamma = self.values(sample).mean(-1).view(-1, self._field.cells.count)
        return self._field.sigma(float(t), gamma).to(y.dtype).view(-1, 1).expand_as(y)

    def values(self, ys: Tensor) -> Tensor:
        """X = fold(Y), in the shape of ``ys``."""
        return self._fold(ys)[0]

    def gamma(self, ys: Tensor) -> Tensor:
        """Γ, of shape (time, m, m), from what ``torchsde.sdeint`` returns."""
        return self.values(ys).mean(-1)[..., self._field.cells.index]

    def _fold(self, y: Tensor) -> tuple[Tensor, Tensor]:
        lo, hi = self._field.problem.box
        period, height = 2 * (hi - lo), y.double() - lo
        sawtooth = height - period * (height / period).round()
        return (lo + sawtooth.abs()).clamp(lo, hi), y.new_ones(()).copysign(sawtooth.to(y.dtype))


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
    """The SDE over one step, on which σ is a given column with one value for each row."""

    def __init__(self, field: MeanField, y0: Tensor, sigma: Tensor) -> None:
        super().__init__(field, y0)
        self._sigma = sigma

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self._sigma.expand_as(y)


class FoldedSystem(ParticleSystem):
    """Replicas of the particle system, stepped by ``torchsde.sdeint`` with Euler's method."""

    has_local_times = has_implicit_steps = False
    most_particle_steps = 2e10

    def __init__(self, setup: Setup, particles: int, rng: np.random.Generator) -> None:
        super().__init__(setup, particles, rng)
        self._rng = rng

    def step_to(self, end: float, implicit: bool = False) -> Step:
        import torchsde

        # Y may start again from X at every step, since fold(Y) is a Markov process.
        y, dt = self.to_box(self.particles.x), end - self.time
        sigma = self.sigma_until(end, self.moments[0])
        sde, ts = _OneStep(self.field, y, sigma.view(-1, 1)), y.new_tensor([self.time, end])
        bm = torchsde.BrownianInterval(
            self.time, end, y.shape, y.dtype, y.device, entropy=int(self._rng.integers(2**63))
        )
        # A dt past the end makes one exact step, where rounding could leave a sliver of a second.
        x = sde.values(torchsde.sdeint(sde, y, ts, bm=bm, method="euler", dt=2 * dt)[-1])
        prediction = None
        if self.field.entrywise:
            before, after = (self.field.drift(self.partials.flatten(1), z) for z in (y, x))
            prediction = Prediction(y, x, before - after)
        self.particles.x = self.to_unit(x)
        summarise(self.particles.x, self.particles.summary)
        self.last = Step(dt, self.moments, self.partials, self.partials, sigma, prediction)
        self.time = end
        self._take_stock()
        return self.last
