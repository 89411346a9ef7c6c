"""Krogstad's fourth-order exponential Runge-Kutta step, for u′ = L·u + rate(t, u), L diagonal.

A step has six *terms*: u, the rates of its four stages, and the rate at the new state. The three
later stages, the new state and its gap from a step of third order are weighted sums of those.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array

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
#: For each sum, its terms, each with the place of its weight among the `weights`.
_places = iter(range(sum(map(len, _TABLEAU))))
SUMS = [[(term, next(_places)) for term in row] for row in _TABLEAU]
_MIXING = np.array([weight for row in _TABLEAU for weight in row.values()])

#: Within this of 0 the recurrence for φ₃ loses over three digits, and nine Taylor terms lose none.
_NEAR = 0.15
_SERIES = np.array([1 / math.factorial(k + 3) for k in reversed(range(9))])


def exponential_step(
    u: Tensor, first: Tensor, rate: Callable[[float, Tensor], Tensor], linear: Tensor, h: float
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The state after a step h, which autograd can follow, and a function for its gap.

    ``rate(share, u)`` is evaluated at that share of the step, and ``first`` is its value at the
    start. ``linear`` is the diagonal of L, which is taken exactly.
    """
    terms, factors = [u, first], torch.from_numpy(weights(linear.numpy(), h)).unbind()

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


def weights(linear: Array, h: float) -> Array:
    """The weights of `SUMS`, along a new first axis. Here φ₀ = exp z and φₖ = 1/k! + z·φₖ₊₁."""
    z = np.multiply.outer((h / 2, h), linear)
    phis = np.empty((2, 4, *linear.shape))
    zero, one, two, three = phis.swapaxes(0, 1)
    np.exp(np.maximum(z, -200), out=zero)  # Subnormal numbers would be slow.
    far, small = np.minimum(z, -_NEAR), z > -_NEAR
    np.divide(np.expm1(far), far, out=one)
    np.divide(one - 1, far, out=two)
    np.divide(two - 0.5, far, out=three)
    near = z[small]
    three[small] = series = np.einsum("ij,j", np.vander(near, len(_SERIES)), _SERIES)
    two[small] = series = 0.5 + near * series
    one[small] = 1 + near * series
    phis[:, 1:] *= h
    return np.einsum("wf,f...->w...", _MIXING, phis.reshape(8, *linear.shape))
