"""Krogstad's fourth-order exponential Runge-Kutta step, for u′ = L·u + rate(t, u), L diagonal.

Its three later stages, the new state, and that state's gap from a step of third order are each a
weighted sum of four terms: u, the first rate, the latest rate, and what is *kept* of the others.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined

#: The `phi_functions` at hL/2, and then at hL.
_HALF_E, _HALF_1, _HALF_2, _, _E, _1, _2, _3 = np.eye(8)
_NONE = 0 * _E
#: For each sum, the weights of u, first, kept and latest, in those functions.
TABLEAU = np.array(
    [
        [_HALF_E, _HALF_1 / 2, _NONE, _NONE],
        [_HALF_E, _HALF_1 / 2 - _HALF_2, _NONE, _HALF_2],
        [_E, _1 - 2 * _2, _NONE, 2 * _2],
        [_E, _1 - 3 * _2 + 4 * _3, 2 * _2 - 4 * _3, 4 * _3 - _2],
        [_NONE, _NONE, 4 * _3 - _2, _2 - 4 * _3],
    ]
)
#: After this sum the latest rate is added to what is kept. After any other, it takes its place.
ADDS_TO_KEPT = 2
#: The share of the step at which each sum but the last is a state.
SHARES = 0.5, 0.5, 1, 1
#: The terms that each sum uses, and their weights one after another.
_TERMS = [np.flatnonzero(row.any(axis=1)).tolist() for row in TABLEAU]
_USED = TABLEAU[TABLEAU.any(axis=2)]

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
    sums = _sums(u, first, rate, iter(_weights(linear.numpy(), h)))
    *_, new = islice(sums, len(SHARES))
    return new, lambda: next(sums)


def _sums(
    u: Tensor, first: Tensor, rate: Callable[[float, Tensor], Tensor], weights: Iterator[Tensor]
) -> Iterator[Tensor]:
    kept = latest = first
    for row, used in enumerate(_TERMS):
        terms = u, first, kept, latest
        leading, *others = (terms[term] for term in used)
        total = leading * next(weights)
        for term in others:
            total.addcmul_(term, next(weights))
        yield total
        kept = kept + latest if row == ADDS_TO_KEPT else latest
        latest = rate(SHARES[row], total)


def _weights(linear: Array, h: float) -> Tensor:
    """The weights that the `TABLEAU` uses, along a new first axis."""
    return torch.from_numpy(np.einsum("wf,f...->w...", _USED, phi_table(linear, h)))


def phi_table(linear: Array, h: Any) -> Array:
    """The functions of the `TABLEAU` along a new first axis, for h that broadcasts to L."""
    phis = phi_functions(np.multiply.outer((0.5, 1), h * linear), h)
    return np.stack(phis, axis=1).reshape(8, *linear.shape)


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
