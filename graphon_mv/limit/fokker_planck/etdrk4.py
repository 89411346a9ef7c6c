"""Krogstad's fourth-order exponential Runge-Kutta step, for rows u with u′ = u·L + rate(t, u)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array

#: The Taylor series of φ₃, highest power first, and how far from 0 it is used.
_SERIES, _NEAR = [1 / math.factorial(k + 3) for k in reversed(range(9))], 0.15


def exponential_step(
    u: Tensor,
    first: Tensor,
    rate: Callable[[float, Tensor], Tensor],
    linear: Tensor,
    h: float,
    *,
    diagonal: bool,
) -> tuple[Tensor, Tensor]:
    """The state after a step h, and its gap from a step of third order.

    ``rate(share, u)`` is evaluated at that share of the step, last of all at the new state.
    ``first`` is its value at the start. ``linear`` is L or its ``diagonal``, and is taken exactly.
    """
    if diagonal:
        halves, wholes = _phi(np.multiply.outer([h / 2, h], linear.numpy()))
    else:
        halves, wholes = (phis.numpy() for phis in _matrix_phi(h * linear))
    (half_1, half_2, _), (phi_1, phi_2, phi_3) = h * halves[1:], h * wholes[1:]
    weights = [halves[0], wholes[0], half_1 / 2, half_2, phi_1 - 2 * phi_2, 2 * phi_2]
    weights += [2 * phi_2 - 4 * phi_3, 4 * phi_3 - phi_2]
    half_e, e, a21, a32, a41, a43, b23, b4 = map(torch.from_numpy, weights)
    times: Callable[..., Tensor] = torch.mul if diagonal else torch.mm
    add: Callable[..., Tensor] = Tensor.addcmul_ if diagonal else Tensor.addmm_

    stage = add(times(u, half_e), first, a21)
    second = rate(0.5, stage)
    third = rate(0.5, add(stage, second - first, a32))
    new = add(times(u, e), first, a41)
    fourth = rate(1, add(stage.copy_(new), third, a43))
    add(add(new, second.add_(third), b23), first + fourth, b4)
    return new, times(fourth.sub_(rate(1, new)), b4)


def _phi(z: Array) -> Array:
    """φ₀ = exp z, …, φ₃ along a new second axis, for z ≤ 0. Here φₖ = 1/k! + z·φₖ₊₁."""
    small = z > -_NEAR
    near, far = np.where(small, z, 0), np.where(small, -1, z)
    near_3 = np.polyval(_SERIES, near)
    near_2 = 0.5 + near * near_3
    far_1 = np.expm1(far) / far
    far_2 = (far_1 - 1) / far
    phis = [
        np.exp(np.maximum(z, -200)),  # Subnormal numbers would slow every product.
        np.where(small, 1 + near * near_2, far_1),
        np.where(small, near_2, far_2),
        np.where(small, near_3, (far_2 - 0.5) / far),
    ]
    return np.stack(phis, axis=1)


def _matrix_phi(z: Tensor) -> tuple[Tensor, Tensor]:
    """φ₀, …, φ₃ of the matrices z/2 and z, by a series near 0 and then by doubling."""
    doublings = max(1, math.ceil(math.log2(float(z.abs().sum(dim=0).max()) / _NEAR + 1)))
    z, one = z / 2**doublings, torch.eye(len(z), dtype=z.dtype)
    horner = [_SERIES[0] * one]
    for coefficient in *_SERIES[1:], 0.5, 1, 1:
        horner.append(torch.addmm(one, horner[-1], z, beta=coefficient))
    phis = torch.stack(horner[:-5:-1])
    # 2ᵏ·φₖ(2z) = φₖ(z)·exp z + Σⱼ φⱼ(z)/(k - j)!, over 1 ≤ j ≤ k.
    sums = z.new_tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0.5, 1, 1]])
    shrink = z.new_tensor([1, 1 / 2, 1 / 4, 1 / 8])[:, None, None]
    for _ in range(doublings):
        halves, phis = phis, (phis @ phis[0]).add_(torch.tensordot(sums, phis, 1)).mul_(shrink)
        phis.masked_fill_(phis.abs() < 1e-100, 0)  # Again, no subnormal numbers.
    return halves, phis
