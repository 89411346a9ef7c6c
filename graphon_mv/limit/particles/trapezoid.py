"""The mean, over one step, of a drift that depends on the entry X itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphon_mv.dynamics import Drift
from graphon_mv.limit.particles.kinks import Kink


class Prediction(NamedTuple):
    """X at a step's start, its predicted end, and the change of minus the drift between them."""

    start: Tensor
    end: Tensor
    change: Tensor


def trapezoid(
    drift: Drift,
    kinks: Sequence[Kink],
    euler: Callable[[Tensor], Tensor],
    x: Tensor,
    partials: Tensor,
    sigma: Tensor,
    dt: float,
) -> tuple[Tensor, Prediction]:
    """Minus the drift of the implicit trapezoidal rule, b(X) + (b(X*) - b(X))/(2 + λ·dt).

    X* is where ``euler`` takes the particles on the step's own noise, and b is taken as linear
    from X to X*, with slope -λ. Heun's method leaves out λ·dt. It is unstable in a steep well, and
    it stalls wherever b(X*) = -b(X), as beside a kink or a wall.
    """
    opposite = partials.flatten(1).neg().to(x.dtype)
    gradient = drift(opposite, x)
    ahead = euler(gradient)
    change = drift(opposite, ahead).sub_(gradient)
    # A negative λ is left out too, since 2 + λ·dt could vanish. The order stays 2.
    damping = torch.addcdiv(x.new_full((), 2), change, ahead - x, value=dt)
    mean = gradient.addcdiv(change, damping.nan_to_num_().clamp_min_(2))
    for kink in kinks:
        if found := kink.catch(partials, sigma, dt, x, x - gradient * dt, ahead):
            caught, ends = found
            mean = torch.where(caught, gradient + (ahead - ends) / dt, mean)
            ahead, change = torch.where(caught, ends, ahead), change.masked_fill_(caught, 0)
    return mean, Prediction(x, ahead, change)
