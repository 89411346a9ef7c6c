"""Quick elementary functions of float32 lanes, as polynomials, for making noise.

They hold only on the ranges that they state. torch's own functions work on lanes everywhere.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from graphon_mv.native.arithmetic import fma, sqrt
from graphon_mv.native.compiling import INLINE, inlined
from graphon_mv.native.lanes import convert, view


def _interpolate(
    function: Callable[[float], float], lo: float, hi: float, degree: int
) -> tuple[float, ...]:
    """Coefficients of the Chebyshev interpolant on [lo, hi], highest power first."""
    fit = Chebyshev.interpolate(np.vectorize(function), degree, domain=[lo, hi])
    return tuple(fit.convert(kind=Polynomial).coef[::-1].tolist())


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Any, factor: float = 1.0) -> Any:
    value = fma(x, factor * coefficients[0], factor * coefficients[1])
    for k in range(2, len(coefficients)):
        value = fma(value, x, factor * coefficients[k])
    return value


_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
# Degree 5 errs by 10⁻⁵, which is finer than the noise's own 16 bits. Degree 7 fills a float32.
_QUICK_LOG, _FULL_LOG = (
    _interpolate(lambda f: math.log1p(f) / f, math.sqrt(0.5) - 1, math.sqrt(2) - 1, degree)
    for degree in (5, 7)
)


@inlined
def scaled_log(x: Any, factor: float, ratio: tuple[float, ...] = _QUICK_LOG) -> Any:
    """``factor``·log x, at the cost of log x.

    That is e·log 2 + log(1 + f), for a positive x = 2ᵉ·(1 + f) with 1 + f in [√½, √2).
    """
    bits = view(x, np.int32)
    exponent = (bits - _ROOT_HALF_BITS) & -(2**23)
    f = view(bits - exponent, np.float32) - 1
    whole = convert(exponent, np.float32) * (factor * math.log(2) / 2**23)
    return fma(f, _polynomial(ratio, f, factor), whole)


# erfinv(v)/v is nearly linear in s = √(2 - log(1 - v²)) - 3, over all float32 v in (-1, 1).
def _erfinv_ratio(s: float) -> float:
    v = math.sqrt(-math.expm1(2 - (s + 3) ** 2))
    return NormalDist().inv_cdf((1 + v) / 2) / math.sqrt(2) / v


_ERFINV_RATIO = _interpolate(_erfinv_ratio, math.sqrt(2) - 3, math.sqrt(18) - 3, 13)


def _erfinv(v: Any) -> Any:
    s = sqrt(2 + scaled_log((1 - v) * (1 + v), -1.0, _FULL_LOG)) - 3
    return v * _polynomial(_ERFINV_RATIO, s)


_SINE_RATIO = _interpolate(lambda s: math.sin(math.pi / 2 * s**0.5) / s**0.5, 0, 1, 3)
_COSINE = _interpolate(lambda s: math.cos(math.pi / 2 * s**0.5), 0, 1, 3)


@inlined
def quarter_turn(v: Any) -> tuple[Any, Any]:
    """The cosine and the sine of πv/2, for v in [-1, 1]."""
    return _polynomial(_COSINE, v * v), v * _polynomial(_SINE_RATIO, v * v)


def quick_log(x: Any) -> Any:
    """log x, for 0 < x < ∞: torch's on tensors, and to 10⁻⁵ on lanes and arrays."""
    return torch.log(x) if torch.is_tensor(x) else scaled_log(x, 1.0)


def quick_erfinv(v: Any) -> Any:
    """erfinv v, for -1 < v < 1: torch's on tensors, and to float32's precision elsewhere."""
    return torch.erfinv(v) if torch.is_tensor(v) else _erfinv(v)


overload(quick_log, jit_options=INLINE, strict=False)(lambda x: lambda x: scaled_log(x, 1.0))
overload(quick_erfinv, jit_options=INLINE, strict=False)(lambda v: _erfinv)
