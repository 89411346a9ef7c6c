"""The default step of a study, from the time scales that a small pilot run shows."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import CallError
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.problem import Problem
from graphon_mv.stepping.clock import Clock

#: The pilot has at most this many vertices, and its step is c over at least the second number.
#: Both trade what it resolves against its cost, which stays a small share of a study's.
_PILOT_SIZE, _PILOT_DIVISOR = 64, 16
#: Where the pilot is examined, as shares of the last time.
_SHARES = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])
_MOST_PILOTS, _POWER_ITERATIONS = 12, 8
#: An entrywise term's curvature is a secant over at least this share of the box to each side, so
#: that a kink has a finite one.
_SECANT = 0.01
#: Keeps the last digits of a measurement from deciding a step.
_SLACK = 1.001


class Scales(NamedTuple):
    """The largest values along a run."""

    #: The spectral radius of the drift's derivative. A step τ is unstable past 2/stiffness.
    stiffness: float
    #: The RMS of the drift, from the first saved time on.
    speed: float
    sigma: float


def steps_for(step: Any, problem: Problem, sizes: list[int], times: Array) -> dict[int, Any]:
    """τ at each size, or the `Clock` of a schedule. By default `step_constant` over n."""
    if step is None:
        c = step_constant(problem, times, sizes[0], measure_scales(problem, times, sizes))
        return {n: c / n for n in sizes}
    if callable(step):
        clocks = {n: Clock(_at_size(step, n), times[-1], f"step({n})") for n in sizes}
        return {n: clock.constant or clock for n, clock in clocks.items()}
    return dict.fromkeys(sizes, checks.positive("step", step))


def _at_size(step: Any, n: int) -> Any:
    try:
        return step(n)
    except TypeError as error:
        expected = "a function of the size n, which gives τ or a schedule: lambda n: lambda k: …"
        raise CallError.of("step", expected, error) from error


def step_vanishes(step: Any, steps: dict[int, Any]) -> bool:
    """Whether τ tends to 0, so that its biases may be discounted. ``step`` is asked far ahead."""
    *_, (_, before), (n, last) = steps.items()
    if callable(step):
        with suppress(LookupError, TypeError):  # It may be a table of the given sizes.
            if not callable(far := step(n * 2**20)):
                return bool(far < last / 8)
            if not far(0) < last(0) / 8:  # So long a schedule cannot be read to its end.
                return False
    return float(last) < float(before)


def step_constant(problem: Problem, times: Array, smallest: int, scales: Scales) -> float:
    """The c of τ = c/n: 1, unless the horizon is shorter or the problem has another time scale.

    Dividing the horizon by a whole number, or halving, keeps round times on the grid of steps.
    """
    horizon, diffusion = float(times[-1]), (4 * scales.sigma / problem.width) ** 2
    rate = max(scales.stiffness / 4, scales.speed / problem.width, diffusion) / _SLACK
    c = horizon / max(math.ceil(horizon * rate), 1) if rate < 1 / 4 else min(horizon, 1)
    # At the smallest size a step must be stable, and its noise a quarter of the box at most.
    excess = c / smallest * max(scales.stiffness, diffusion) / _SLACK
    return c / 2 ** math.ceil(math.log2(max(excess, 1)))


def measure_scales(problem: Problem, times: Array, sizes: list[int]) -> Scales:
    """Run PNSGD at a small size, again with shorter steps until its scales allow its step.

    No seed of the user's changes the result.
    """
    first, n = times[times > 0][0], min(sizes[-1], _PILOT_SIZE)
    examined = np.unique(np.append(_SHARES * times[-1], first).astype(np.float32)).astype(float)
    divisor = max(sizes[0], _PILOT_DIVISOR)

    def pilot(at: Array, tau: float) -> Scales:
        run = torch.from_numpy(pnsgd(problem, at, n=n, step=tau, rng=0)["weights"].to_numpy())
        rows = np.array([_scales(problem, t, w, tau) for t, w in zip(at, run, strict=True)])
        rows[at < min(0.999 * first, at[-1]), 1] = 0
        return Scales(*rows.max(axis=0).tolist())

    c = step_constant(problem, times, divisor, pilot(examined[:1], min(times[-1], 1) / divisor))
    for _ in range(_MOST_PILOTS):
        scales = pilot(examined, c / divisor)
        if (allowed := step_constant(problem, times, divisor, scales)) >= c:
            break
        # An unstable run visits stiffer states than a stable one, so it may ask for too much.
        c = max(allowed, c / 4)
    return scales


def _scales(problem: Problem, t: float, w: Tensor, tau: float) -> Scales:
    """Those of one matrix. The stiffness is that of the mean field plus that of single entries."""
    drift, entries = problem.drift, w.reshape(-1, 1)

    def added(x: Tensor, gamma: Tensor) -> Tensor:
        """The user's drift, in the shape of ``entries``."""
        if drift.function is None:
            return 0 * entries
        return drift.function(t, x.view_as(w), gamma.view_as(w)).reshape(-1, 1)

    def partials(moments: Tensor) -> Tensor:
        """DₖF, with the user's drift as a part of the force on the entry itself."""
        kernels = dict(zip(drift.features, moments.view(-1, *w.shape), strict=True))
        found = drift.potential.partials_at(kernels, None)
        forces = torch.stack([(found.get(f, 0) + 0 * w).ravel() for f in drift.features])
        forces[0] -= added(w, moments[0])[:, 0]
        return forces

    moments = torch.stack([w, *(feature(w) for feature in drift.entrywise)]).flatten(1)
    forces, sigma = partials(moments), float(problem.diffusion(t, w[None]).max())
    noise = torch.from_numpy(np.random.default_rng(0).normal(0.5, 1, w.shape))
    linear = Linearisation(problem, partials, moments)
    stiffness, _ = linear.stiffness(entries, (noise + noise.T).view(-1, 1), _POWER_ITERATIONS)
    reach = max(sigma * math.sqrt(tau), _SECANT * problem.width)
    left, right = ((entries + shift).clamp(*problem.box) for shift in (-reach, reach))
    rise = drift(forces, right) - drift(forces, left) + added(right, w) - added(left, w)
    curvature = rise / (right - left)
    return Scales(stiffness + _rms(curvature), _rms(drift(forces, entries)), sigma)


def _rms(values: Tensor) -> float:
    return float(values.detach().square().mean().sqrt())
