"""The verdict of a convergence study.

A falling gap does not show convergence: with a wrong limit or a fixed step, the gap still falls
for as long as noise is most of it. So the rule looks for a floor, a bias that stays as n grows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.studies.estimates import Rate, fitted_rate, jackknife_variance, squared_bias

#: A bias must shrink by this factor each time n is quadrupled. Like n^(-½), it would by 2.
_SHRINKAGE = 1.5
_FLOOR_FOUND, _FLOOR_ABSENT = 3, 2
_SLOWEST_RATE = -1 / 4
_REFERENCE_SHARE = 1 / 3
_FEWEST_REPLICAS = 3


class Evidence(NamedTuple):
    """What the runs showed.

    ``gaps`` of shape (n, replica) are the largest over time. ``blocks`` of shape
    (n, replica, time, 8, 8) are block means of the differences from the reference. A gap of at
    most ``rounding`` is zero.
    """

    sizes: Array
    gaps: Array
    blocks: Array
    reference_error: float
    rounding: float


class Judgement(NamedTuple):
    """The verdict, the statistics behind it, and a sentence that says why."""

    verdict: str
    reason: str
    rate: Rate
    floor_z: float
    bias: Array


def judge(evidence: Evidence, deterministic: bool = False) -> Judgement:
    """Fit the rate, test for a floor, and decide."""
    sizes, gaps, blocks = evidence[:3]
    if deterministic or (gaps.shape[1] > 1 and (blocks == blocks[:, :1]).all()):
        copies = [0] * _FEWEST_REPLICAS
        gaps, blocks = gaps[:, copies], blocks[:, copies]
    replicas = gaps.shape[1]
    visible = (gaps > evidence.rounding).all(axis=1)
    logs = np.log(gaps[visible])
    spread = (logs - logs[:, :1]).var(axis=1, ddof=1) if replicas > 1 else np.nan * logs[:, 0]
    rate = fitted_rate(np.log(sizes[visible]), logs.mean(axis=1), spread / replicas, replicas)
    squares = [squared_bias(runs).max() if replicas > 1 else np.nan for runs in blocks]
    bias = np.sqrt(np.maximum(squares, 0))
    z = _floor_z(sizes, blocks) if replicas >= _FEWEST_REPLICAS else math.nan
    return Judgement(*_decide(evidence, rate, z, bias[-1]), rate, z, bias)


def _floor_z(sizes: Array, blocks: Array) -> float:
    """(1.5·b - c) over its standard error, for b = ‖bias at N‖² and c = ⟨bias at N, at N/4⟩."""
    middle = int(np.abs(np.log(4 * sizes[:-1] / sizes[-1])).argmin())
    shrinkage = _SHRINKAGE ** math.log(sizes[-1] / sizes[middle], 4)

    def kept(last: Array, earlier: Array) -> float:
        overlap = (last.mean(axis=0) * earlier.mean(axis=0)).mean()
        return shrinkage * squared_bias(last).mean() - overlap

    # Rounding t/τ, or labels to a grid, gives a bias of order 1/n whose shape and sign jump about.
    # Its overlaps say nothing, so a clear fall in size from any earlier n is no floor either.
    def not_fallen(last: Array, earlier: Array) -> float:
        return shrinkage**2 * squared_bias(last).mean() - squared_bias(earlier).mean()

    scaled = [blocks[k] * sizes[k] / sizes[middle] for k in range(middle + 1)]
    fall = min(_z_score(not_fallen, blocks[-1], earlier) for earlier in scaled)
    z = _z_score(kept, blocks[-1], blocks[middle])
    return min(z, fall) if fall < -_FLOOR_FOUND else z


def _z_score(statistic: Callable[..., float], *samples: Array) -> float:
    """Without noise, any value but 0 is infinitely many standard errors."""
    value, error = float(statistic(*samples)), math.sqrt(jackknife_variance(statistic, *samples))
    return value / error if error else math.copysign(math.inf, value) if value else 0.0


def _decide(evidence: Evidence, rate: Rate, z: float, bias: float) -> tuple[str, str]:
    n, gap, error = evidence.sizes[-1], evidence.gaps[-1].mean(), evidence.reference_error
    if max(evidence.gaps[-1].max(), error) <= evidence.rounding:
        return "converges", f"The gap at n = {n} is zero, up to rounding."
    if not error <= _REFERENCE_SHARE * gap:
        return "unresolved", (
            f"The reference's error, {error:.2g}, is over a third of the gap at n = {n}, "
            f"{gap:.2g}. Pass a more accurate limit."
        )
    if math.isnan(z):
        return "unresolved", f"It takes {_FEWEST_REPLICAS} replicas to tell a bias from noise."
    score = "without noise" if math.isinf(z) else f"z = {z:.1f}"
    floor = f"A bias of {bias:.2g} at n = {n}"
    if z > _FLOOR_FOUND and bias > error:
        return "does not converge", f"{floor} is not shrinking as n grows ({score})."
    if z > _FLOOR_FOUND:
        return "unresolved", (
            f"{floor} is not shrinking ({score}), but the reference's error, {error:.2g}, could "
            "explain it. Pass a more accurate limit."
        )
    if z >= _FLOOR_ABSENT:
        return "unresolved", f"{floor} may or may not be a floor ({score}). Add replicas."
    if not rate.rate_ci_high < _SLOWEST_RATE:
        return "unresolved", (
            f"No floor shows ({score}), but the rate may be as slow as {rate.rate_ci_high:.2f}. "
            "Add replicas or larger sizes."
        )
    return "converges", (
        f"The gap falls like n^{rate.rate:.2f} to {gap:.2g} at n = {n}, and no floor shows ({score})."
    )
