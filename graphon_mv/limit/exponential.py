"""Krogstad's fourth-order exponential Runge-Kutta step, for u′ = -decay·u + rate(t, u)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array

_SERIES = [1 / math.factorial(k + 3) for k in reversed(range(9))]


def exponential_step(
    u: Tensor, first: Tensor, rate: Callable[[float, Tensor], Tensor], decay: Array, h: float
) -> tuple[Tensor, Tensor]:
    """The state after a step h, and its gap from a step of third order.

    ``rate(share, u)`` is evaluated at that share of the step, last of all at the new state.
    ``first`` is its value at the start. The decay is taken exactly.
    """
    (half_e, e), (half_1, phi_1), (half_2, phi_2), (_, phi_3) = _phi(
        np.stack([-h / 2 * decay, -h * decay])
    )
    weights = [half_1 / 2, half_2, phi_1 - 2 * phi_2, 2 * phi_2]
    weights += [phi_1 - 3 * phi_2 + 4 * phi_3, 2 * phi_2 - 4 * phi_3, 4 * phi_3 - phi_2]
    a21, a32, a41, a43, b1, b23, b4 = torch.from_numpy(h * np.stack(weights))

    stage = (u * torch.from_numpy(half_e)).addcmul_(a21, first)
    second = rate(0.5, stage)
    third = rate(0.5, stage.addcmul_(a32, second).addcmul_(a32, first, value=-1))
    new = u * torch.from_numpy(e)
    fourth = rate(1, torch.addcmul(new, a41, first, out=stage).addcmul_(a43, third))
    new.addcmul_(b1, first).addcmul_(b23, second.add_(third)).addcmul_(b4, fourth)
    return new, fourth.sub_(rate(1, new)).mul_(b4)


def _phi(z: Array) -> tuple[Array, Array, Array, Array]:
    """φ₀ = exp z, …, φ₃ for z ≤ 0, where φₖ = 1/k! + z·φₖ₊₁."""
    small = z > -0.15
    near, far = np.where(small, z, 0), np.where(small, -1, z)
    near_3 = np.polyval(_SERIES, near)
    near_2 = 0.5 + near * near_3
    far_1 = np.expm1(far) / far
    far_2 = (far_1 - 1) / far
    return (
        np.exp(np.maximum(z, -200)),  # Subnormal numbers would slow every product.
        np.where(small, 1 + near * near_2, far_1),
        np.where(small, near_2, far_2),
        np.where(small, near_3, (far_2 - 0.5) / far),
    )
