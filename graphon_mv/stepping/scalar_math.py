"""Scalar versions of a few torch functions, so that one formula serves tensors and kernels.

LLVM vectorises a loop only if it has no branch and no call to libm. So the logarithm and erfinv
are polynomials, and every constant is a float32, which widens nothing.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from graphon_mv.compiling import INLINE, inlined

ZERO, HALF, ONE, TWO = np.array([0, 0.5, 1, 2], dtype=np.float32)


def _interpolate(
    function: Callable[[float], float], lo: float, hi: float, degree: int
) -> tuple[np.float32, ...]:
    """Coefficients of the Chebyshev interpolant on [lo, hi], highest power first."""
    fit = Chebyshev.interpolate(np.vectorize(function), degree, domain=[lo, hi])
    return tuple(fit.convert(kind=Polynomial).coef[::-1].astype(np.float32))


@inlined
def _polynomial(coefficients: tuple[np.float32, ...], x: Any) -> Any:
    """Horner's rule in x², on two chains that overlap in the processor. The degree is odd."""
    odd, even = coefficients[0], coefficients[1]
    for k in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[k], even * (x * x) + coefficients[k + 1]
    return odd * x + even


_LOG_2 = np.float32(math.log(2))
_ROOT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
# Degree 5 errs by 10⁻⁵, which is finer than the noise's own 16 bits. Degree 7 fills a float32.
_QUICK_LOG, _FULL_LOG = (
    _interpolate(lambda f: math.log1p(f) / f, math.sqrt(0.5) - 1, math.sqrt(2) - 1, degree)
    for degree in (5, 7)
)


@inlined
def _log(x: Any, ratio: tuple[np.float32, ...]) -> Any:
    """log x = e·log 2 + log(1 + f), for a positive x = 2ᵉ·(1 + f) with 1 + f in [√½, √2)."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    f = np.int32(bits - np.int32(exponent << 23)).view(np.float32) - ONE
    return np.float32(exponent) * _LOG_2 + f * _polynomial(ratio, f)


# erfinv(v)/v is nearly linear in s = √(2 - log(1 - v²)) - 3, over all float32 v in (-1, 1).
_CENTRE = np.float32(3)


def _erfinv_ratio(s: float) -> float:
    v = math.sqrt(-math.expm1(2 - (s + 3) ** 2))
    return NormalDist().inv_cdf((1 + v) / 2) / math.sqrt(2) / v


_ERFINV_RATIO = _interpolate(_erfinv_ratio, math.sqrt(2) - 3, math.sqrt(18) - 3, 13)


def _erfinv(v: Any) -> Any:
    s = np.sqrt(TWO - _log((ONE - v) * (ONE + v), _FULL_LOG)) - _CENTRE
    return v * _polynomial(_ERFINV_RATIO, s)


_SINE_RATIO = _interpolate(lambda s: math.sin(math.pi / 2 * s**0.5) / s**0.5, 0, 1, 3)
_COSINE = _interpolate(lambda s: math.cos(math.pi / 2 * s**0.5), 0, 1, 3)


@inlined
def quarter_turn(v: Any) -> tuple[Any, Any]:
    """The cosine and the sine of πv/2, for v in [-1, 1]."""
    return _polynomial(_COSINE, v * v), v * _polynomial(_SINE_RATIO, v * v)


def _clamp(x: Any, lo: Any, hi: Any) -> Any:
    raised = lo if x < lo else x  # In this order a NaN passes through, as it does in torch.
    return hi if raised > hi else raised


def _teach(function: Callable[..., Any], scalar: Callable[..., Any]) -> None:
    overload(function, jit_options=INLINE, strict=False)(lambda *arguments: scalar)


_teach(torch.clamp, _clamp)
_teach(torch.erfinv, _erfinv)
_teach(torch.log, lambda x: _log(x, _QUICK_LOG))
_teach(torch.relu, lambda x: ZERO if x < ZERO else x)
_teach(torch.round, lambda x: np.rint(x))
_teach(torch.sign, lambda x: np.copysign(ONE, x))
_teach(torch.sqrt, lambda x: np.sqrt(x))
