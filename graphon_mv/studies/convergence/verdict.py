"""The verdict of a convergence study.

A falling gap does not show convergence: with a wrong limit or a fixed step, the gap still falls
for as long as noise is most of it. So the rule looks for a floor, a bias that stays as n grows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.studies.common.estimates import Rate, fitted_rate, jackknife_variance, squared_bias

#: When n is quadrupled, a floor shrinks by less than the first, and n^(-½) by the second.
_LEAST_SHRINKAGE, _USUAL_SHRINKAGE = 1.5, 2
#: In standard errors.
_CLEAR, _DOUBTFUL = 3, 2
_SLOWEST_RATE = -1 / 4
_REFERENCE_SHARE = 1 / 3
_NEGLIGIBLE_SHARE = 1 / 10
_FEWEST_REPLICAS = 3


class Evidence(NamedTuple):
    """What the runs showed, and what is known beforehand."""

    sizes: Array
    #: The largest cut gap over time, of shape (n, replica).
    gaps: Array
    #: Block means of the differences from the reference, of shape (n, replica, time, 8, 8).
    blocks: Array
    reference_error: float
    #: A gap of at most this is zero.
    rounding: float
    #: Whether all replicas are known to be equal.
    deterministic: bool = False
    #: How far clipping widens the box, if the step does not shrink with n.
    lasting_widening: float = 0
    #: The bias of order 1/n that rounding labels and times may leave at the largest size.
    rounding_bias: float = 0


class Judgement(NamedTuple):
    """The verdict, a sentence that says why, and the statistics behind it."""

    verdict: str
    reason: str
    rate: Rate
    #: The RMS over blocks of the mean difference, at the worst time, for each size.
    bias: Array
    #: By how many standard errors the bias shrinks more slowly than a floor may, and than n^(-½).
    floor_z: float
    slowness_z: float


def judge(evidence: Evidence) -> Judgement:
    """Fit the rate, test for a floor, and decide."""
    sizes, gaps, blocks = evidence[:3]
    if evidence.deterministic or (gaps.shape[1] > 1 and (blocks == blocks[:, :1]).all()):
        copies = [0] * _FEWEST_REPLICAS
        gaps, blocks = gaps[:, copies], blocks[:, copies]
    replicas = gaps.shape[1]
    visible = (gaps > evidence.rounding).all(axis=1)
    logs = np.log(gaps[visible])
    spread = (logs - logs[:, :1]).var(axis=1, ddof=1) if replicas > 1 else np.nan * logs[:, 0]
    rate = fitted_rate(np.log(sizes[visible]), logs.mean(axis=1), spread / replicas, replicas)
    squares = [squared_bias(runs).max() if replicas > 1 else np.nan for runs in blocks]
    floor, slowness = (
        _persistence(sizes, blocks, factor) if replicas >= _FEWEST_REPLICAS else math.nan
        for factor in (_LEAST_SHRINKAGE, _USUAL_SHRINKAGE)
    )
    found = Judgement("", "", rate, np.sqrt(np.maximum(squares, 0)), floor, slowness)
    verdict, reason = _decide(evidence, found)
    return found._replace(verdict=verdict, reason=reason)


def _persistence(sizes: Array, blocks: Array, factor: float) -> float:
    """(factor·b - c) over its standard error, for b = ‖bias at N‖², c = ⟨bias at N, at N/4⟩."""
    middle = int(np.abs(np.log(4 * sizes[:-1] / sizes[-1])).argmin())
    factor **= math.log(sizes[-1] / sizes[middle], 4)
    z = _z_score(partial(_by_overlap, factor), blocks[-1], blocks[middle])
    # Rounding t/τ, or labels to a grid, gives a bias of order 1/n whose shape and sign jump about.
    # Its overlaps say nothing, so a clear fall in size from any earlier n counts too.
    scaled = [blocks[k] * sizes[k] / sizes[middle] for k in range(middle + 1)]
    fall = min(_z_score(partial(_by_size, factor), blocks[-1], earlier) for earlier in scaled)
    return min(z, fall) if fall < -_CLEAR else z


def _by_overlap(factor: float, last: Array, earlier: Array) -> float:
    return factor * squared_bias(last).mean() - (last.mean(axis=0) * earlier.mean(axis=0)).mean()


def _by_size(factor: float, last: Array, earlier: Array) -> float:
    return factor**2 * squared_bias(last).mean() - squared_bias(earlier).mean()


def _z_score(statistic: Callable[..., float], *samples: Array) -> float:
    """Without noise, any value but 0 is infinitely many standard errors."""
    value, error = float(statistic(*samples)), math.sqrt(jackknife_variance(statistic, *samples))
    return value / error if error else math.copysign(math.inf, value) if value else 0.0


def _decide(evidence: Evidence, found: Judgement) -> tuple[str, str]:
    n, gap, error = evidence.sizes[-1], evidence.gaps[-1].mean(), evidence.reference_error
    z, bias, (rate, _, slowest) = found.floor_z, found.bias[-1], found.rate
    slowest = rate if math.isnan(slowest) else slowest  # Equal replicas give no interval.
    score = "in runs without noise" if math.isinf(z) else f"z = {z:.1f}"
    the_bias, the_gap = f"A bias of {bias:.2g} at n = {n}", f"the gap of {gap:.2g} at n = {n}"
    the_error, remedy = f"reference's error of {error:.2g}", "Pass a more accurate limit."
    if max(evidence.gaps[-1].max(), error) <= evidence.rounding:
        return "converges", f"The gap at n = {n} is zero, up to rounding."
    if not error <= _REFERENCE_SHARE * gap:
        return "unresolved", f"The {the_error} is over a third of {the_gap}. {remedy}"
    if math.isnan(z):
        return "unresolved", f"It takes {_FEWEST_REPLICAS} replicas to tell a bias from noise."
    if math.isinf(z) and bias <= max(evidence.rounding, min(error, _NEGLIGIBLE_SHARE * gap)):
        z = -math.inf  # The runs are exact at their labels, and what stays is the reference's.
    if z > _CLEAR and error < bias <= error + evidence.rounding_bias:
        return "unresolved", (
            f"{the_bias} stays, but rounding the labels to a grid or the times to iterates could "
            "explain it. Add larger sizes."
        )
    if z > _CLEAR and bias > error:
        return "does not converge", f"{the_bias} is a floor: it hardly shrinks with n ({score})."
    if z > _CLEAR:
        return "unresolved", f"{the_bias} stays, but the {the_error} could explain it. {remedy}"
    if z >= _DOUBTFUL or (z > 0 and found.slowness_z > _DOUBTFUL):
        return "unresolved", f"{the_bias} may be a floor ({score}). Add replicas or larger sizes."
    if evidence.lasting_widening > gap:
        return "unresolved", (
            f"No floor shows yet, but step does not shrink, and clipping widens the box by "
            f"{evidence.lasting_widening:.2g}, more than {the_gap}. Let step shrink with n."
        )
    if math.isinf(z) and not rate < _SLOWEST_RATE:
        return "unresolved", f"No floor shows, but the rate is only {rate:.2f}. Add larger sizes."
    if not slowest < _SLOWEST_RATE:
        return "unresolved", (
            f"No floor shows ({score}), but the rate may be as slow as {slowest:.2f}. "
            "Add replicas or larger sizes."
        )
    return "converges", f"No floor shows ({score}), and {the_gap} is falling like n^{rate:.2f}."
