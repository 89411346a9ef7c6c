"""Krogstad's fourth-order exponential Runge-Kutta step, for u′ = L·u + rate(t, u), L diagonal."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array

#: Within this of 0 the recurrence for φ₃ loses over three digits, and nine Taylor terms lose none.
_NEAR = 0.15
_SERIES = [1 / math.factorial(k + 3) for k in reversed(range(9))]
#: From φ₁, φ₂, φ₃ at hL/2 and then at hL, to the method's weights over h.
_WEIGHTS = torch.tensor(
    [
        [0.5, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, -2, 0],
        [0, 0, 0, 0, 2, 0],
        [0, 0, 0, 0, 2, -4],
        [0, 0, 0, 0, -1, 4],
    ],
    dtype=torch.float64,
    device="cpu",
)


def exponential_step(
    u: Tensor, first: Tensor, rate: Callable[[float, Tensor], Tensor], linear: Tensor, h: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The state after a step h, which autograd can follow; the last stage's rate; its weight.

    With the rate at the new state in place of that one, the step would be of third order.
    ``rate(share, u)`` is evaluated at that share of the step, and ``first`` is its value at the
    start. ``linear`` is the diagonal of L, which is taken exactly.
    """
    z = np.multiply.outer([h / 2, h], linear.numpy())
    half_e, e = torch.from_numpy(np.exp(np.maximum(z, -200)))  # Subnormal numbers would be slow.
    phis = torch.from_numpy(_phi(z)).view(6, -1)
    a21, a32, a41, a43, b23, b4 = (h * _WEIGHTS @ phis).view(6, *linear.shape)

    stage = (u * half_e).addcmul_(first, a21)
    second = rate(0.5, stage)
    third = rate(0.5, stage.addcmul(second - first, a32))
    new = (u * e).addcmul_(first, a41)
    fourth = rate(1, new.addcmul(third, a43))
    return new.addcmul_(second + third, b23).addcmul_(first + fourth, b4), fourth, b4


def _phi(z: Array) -> Array:
    """φ₁, φ₂, φ₃ along a new second axis, for z ≤ 0. Here φ₀ = exp z and φₖ = 1/k! + z·φₖ₊₁."""
    phis = np.empty((len(z), 3, *z.shape[1:]))
    one, two, three = phis.swapaxes(0, 1)
    far, small = np.minimum(z, -_NEAR), z > -_NEAR
    np.divide(np.expm1(far), far, out=one)
    np.divide(one - 1, far, out=two)
    np.divide(two - 0.5, far, out=three)
    near = z[small]
    three[small] = series = (np.vander(near, len(_SERIES)) * _SERIES).sum(axis=1)
    two[small] = series = 0.5 + near * series
    one[small] = 1 + near * series
    return phis
