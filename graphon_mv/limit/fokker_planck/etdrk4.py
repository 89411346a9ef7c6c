"""Krogstad's fourth-order exponential Runge-Kutta step, for u′ = L·u + rate(t, u), L diagonal.

A step has six *terms*: u, the rates of its four stages, and the rate at the new state. The three
later stages, the new state and its gap from a step of third order are weighted sums of those.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined

#: The share of the step at which each term after the first two is evaluated.
SHARES = 0.5, 0.5, 1, 1

#: exp z and h·φₖ(z), at z = hL/2 and then at z = hL.
_HALF_E, _HALF_1, _HALF_2, _, _E, _1, _2, _3 = np.eye(8)
#: The weight of each term in each sum.
_TABLEAU = (
    {0: _HALF_E, 1: _HALF_1 / 2},
    {0: _HALF_E, 1: _HALF_1 / 2 - _HALF_2, 2: _HALF_2},
    {0: _E, 1: _1 - 2 * _2, 3: 2 * _2},
    {0: _E, 1: _1 - 3 * _2 + 4 * _3, 2: 2 * _2 - 4 * _3, 3: 2 * _2 - 4 * _3, 4: 4 * _3 - _2},
    {4: 4 * _3 - _2, 5: _2 - 4 * _3},
)
#: For each sum, its terms, each with the place of its weight among all weights.
_places = iter(range(sum(map(len, _TABLEAU))))
SUMS = [[(term, next(_places)) for term in row] for row in _TABLEAU]
#: From the eight functions to those weights.
MIXING = np.array([weight for row in _TABLEAU for weight in row.values()])

#: Within this of 0 the recurrence for φ₃ loses over three digits, and nine Taylor terms lose none.
_NEAR = 0.15
_SERIES = tuple(1 / math.factorial(k + 3) for k in reversed(range(9)))


def exponential_step(
    u: Tensor, first: Tensor, rate: Callable[[float, Tensor], Tensor], linear: Tensor, h: float
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The state after a step h, which autograd can follow, and a function for its gap.

    ``rate(share, u)`` is evaluated at that share of the step, and ``first`` is its value at the
    start. ``linear`` is the diagonal of L, which is taken exactly.
    """
    terms, factors = [u, first], _weights(linear.numpy(), h).unbind()

    def next_sum() -> Tensor:
        (term, place), *others = SUMS[len(terms) - 2]
        total = terms[term] * factors[place]
        for term, place in others:
            total.addcmul_(terms[term], factors[place])
        return total

    for share in SHARES[:-1]:
        terms.append(rate(share, next_sum()))
    new = next_sum()

    def gap() -> Tensor:
        terms.append(rate(SHARES[-1], new))
        return next_sum()

    return new, gap


def _weights(linear: Array, h: float) -> Tensor:
    """The weights of `SUMS`, along a new first axis."""
    phis = np.stack(phi_functions(np.multiply.outer((h / 2, h), linear), h), axis=1)
    return torch.from_numpy(np.einsum("wf,f...->w...", MIXING, phis.reshape(8, *linear.shape)))


@inlined
def phi_functions(z: Any, h: float) -> tuple[Any, Any, Any, Any]:
    """φ₀ = exp z, and h·φₖ for φₖ = 1/k! + z·φₖ₊₁ up to k = 3, at a number or an array z ≤ 0."""
    near, far = np.maximum(z, -_NEAR), np.minimum(z, -_NEAR)
    near_3 = _SERIES[0]
    for coefficient in _SERIES[1:]:
        near_3 = near_3 * near + coefficient
    near_2 = 0.5 + near * near_3
    far_1 = np.expm1(far) / far
    far_2 = (far_1 - 1) / far
    if_near = h * (z > -_NEAR)
    if_far = h - if_near
    return (
        np.exp(np.maximum(z, -200)),  # Subnormal numbers would be slow.
        if_near * (1 + near * near_2) + if_far * far_1,
        if_near * near_2 + if_far * far_2,
        if_near * near_3 + if_far * (far_2 - 0.5) / far,
    )
