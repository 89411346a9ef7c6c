"""The two kinds of time step for the Fokker-Planck equation.

Each gives the new point, the estimate of its state's error, and the size of any further error.
``varying`` is σ's schedule if a D that is constant in z may change within the step, and else None.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.rosenbrock import GAMMA, Jacobian, rosenbrock_step
from graphon_mv.limit.deterministic.stepper import Stepper
from graphon_mv.limit.fokker_planck.equation import Equation, Point, diffusion_at
from graphon_mv.limit.fokker_planck.step_loop import StepLoop
from graphon_mv.limit.schedule import GAUSS_SHARES, Schedule

#: The later nodes of Simpson's rule and those of Gauss's with two, and the difference of the rules.
_SHARES = 0.5, 1, *GAUSS_SHARES
_SIMPSON_LESS_GAUSS = torch.tensor([1, 4, 1, -3, -3], dtype=torch.float64, device="cpu") / 6


def explicit_step(
    stepper: Stepper,
    equation: Equation,
    now: Point,
    h: float,
    varying: Schedule | None,
    exact: Tensor,
) -> tuple[Point, Tensor, float]:
    """ETDRK4, in which the decay by the `exact_diffusion` is exact."""
    noise, last = _StepNoise(stepper, h, varying, exact), now

    def rate(share: float, state: Tensor) -> Tensor:
        nonlocal last
        diffusion = noise(share, state @ equation.transport.moments[:, 0]) if varying else exact
        last = equation.at(noise.time_at(share), state, diffusion)
        return equation.full_rate(last, exact) if varying else last.rate

    first = equation.full_rate(now, exact) if varying else now.rate
    _, gap_at_end, decay = equation.step(now, exact, first, rate, h)
    gap = gap_at_end()
    # The gap compares two states at one time, so it is blind to an error in an integral over t.
    if not stepper.is_steady:
        rates = equation.rates_at(now, [noise.time_at(share) for share in _SHARES])
        missed = h * torch.tensordot(_SIMPSON_LESS_GAUSS, rates, 1)
        gap = torch.hypot(gap, missed / (1 + h * decay))
    return last, gap, noise.missed(equation, now)


def compiled_step(
    stepper: Stepper, loop: StepLoop, now: Point, h: float, varying: Schedule | None, exact: Tensor
) -> tuple[Point, Array, float] | None:
    """`explicit_step` if ``loop`` takes it, with the sizes of the errors in place of the gap."""
    noise = _StepNoise(stepper, h, varying, exact)
    found = loop.step(now, noise.time_at(1), h, exact, noise if varying else None)
    return found and (*found, noise.missed(loop.equation, now))


def exact_diffusion(stepper: Stepper, now: Point, h: float, varying: Schedule | None) -> Tensor:
    """The D of the step's middle."""
    if not varying:
        return now.diffusion
    return diffusion_at(stepper.classes, stepper.time + h / 2, now.moments[0])


class _StepNoise:
    """A D that is constant in z, at the stages of one explicit step."""

    def __init__(self, stepper: Stepper, h: float, varying: Schedule | None, exact: Tensor) -> None:
        self._classes, self._varying, self._exact = stepper.classes, varying, exact
        self._start, self._h = stepper.time, h
        self._stages: list[Tensor] = []

    def time_at(self, share: float) -> float:
        return Schedule.within(self._start, self._start + self._h, share)

    def __call__(self, share: float, gamma: Tensor) -> Tensor:
        self._stages.append(diffusion_at(self._classes, self.time_at(share), gamma))
        return self._stages[-1]

    def missed(self, equation: Equation, now: Point) -> float:
        """The error from what the stages so far miss of ∫D dt."""
        if not (varying := self._varying):
            return 0.0
        classes, h, exact = self._classes, self._h, self._exact.numpy()
        first, second, third, *_, last = (each.numpy() for each in (now.diffusion, *self._stages))
        if varying.is_tabulated:
            mean = varying.tabulated_mean_square(self._start, self._start + h)
            simpson = (first + 4 * exact + last) / 6
            missed = h * np.abs(simpson - 2 * mean / classes.problem.width**2)
        else:  # A jump that Γ sets off shows as a bend as large as the change.
            bend = first + last - second - third
            missed = h * np.maximum(np.abs(bend) - np.abs(last - first) / 8, 0)
        decay = equation.decay.numpy()
        answer = now.state * torch.from_numpy(missed * decay / (1 + h * exact * decay))
        size = classes.norm_from_squares(answer.square_() @ equation.error_weights)
        return float(size + missed.max())


def implicit_step(
    stepper: Stepper, equation: Equation, now: Point, h: float, varying: Schedule | None
) -> tuple[Point, Tensor, float]:
    """A Rosenbrock step, which factorises one matrix for each class."""
    start, end, transport, last = stepper.time, stepper.time + h, equation.transport, now
    # The equation acts on rows, so each of these matrices is the transpose of I - γhA.
    matrices = equation.matrices(now).mul_(-GAMMA * h)
    matrices.diagonal(dim1=1, dim2=2).add_(1)
    # With several threads, MKL can hang on a batch of matrices of over about 150 rows.
    batches = matrices.mT.split(len(matrices) if len(equation.decay) < 128 else 1)
    factors = [torch.linalg.lu_factor_ex(batch)[:2] for batch in batches]

    def solve(rows: Tensor) -> Tensor:
        parts = zip(factors, rows.mT.split(len(batches[0])), strict=True)
        solved = torch.cat([torch.linalg.lu_solve(*lu, part) for lu, part in parts]).mT
        solved[..., 0] = 0  # No rounding in the total mass.
        return solved

    def rate(share: float, state: Tensor) -> Tensor:
        nonlocal last
        known = None if varying else now.diffusion
        last = equation.at(Schedule.within(start, end, share), state, known)
        return equation.full_rate(last)

    time_slope = None
    if varying:
        later = diffusion_at(stepper.classes, Schedule.within(start, end, 0.01), now.moments[0])
        slope = (later - now.diffusion) / (0.01 * h)
        time_slope = -slope * equation.decay * now.state
        time_slope[:, -1:] += 2 * slope
    answers = (now.state @ torch.stack(transport.rates)).transpose(0, 1)
    partials: Callable[[Tensor], Tensor] = stepper.classes.partials
    if equation.nodes:
        partials = partial(stepper.classes.mean_partials, now.time, *equation.nodes.law(now.state))
    jacobian = Jacobian(now.moments, partials, solve, answers, lambda r: r @ transport.moments)
    first = equation.full_rate(now)
    new, gap = rosenbrock_step(stepper, jacobian, now.state, first, rate, h, time_slope)
    gap[:, -2:] /= new[:, -2:].abs().clamp_(min=1)  # A large local time errs relatively.
    return last, gap, 0.0
