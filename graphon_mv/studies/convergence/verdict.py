"""The verdict of a convergence study.

A falling gap does not show convergence: with a wrong limit or a fixed step, the gap still falls
for as long as noise is most of it. So the rule bounds the floor, the bias that stays as n grows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.studies.common.estimates import small_floor
from graphon_mv.studies.convergence.evidence import Evidence
from graphon_mv.studies.convergence.extrapolation import Floor

#: In standard errors: for `floor_bound`, for a floor that is shown, and for one that is suspected.
#: These and the next three were set on the seeds below 2000 of tests/stress/verdicts.py.
_BOUND, _CLEAR, _DOUBTFUL = 2, 4, 2.5
#: The multiples of the extrapolation's expected error that the bound adds, and that a floor must
#: exceed to be shown.
_MODEL_IN_BOUND, _MODEL_IN_TEST = 1, 2
#: The estimate itself must be under this share of the margin, since a bound can just miss a floor.
_LARGEST_ESTIMATE = 0.4
#: A smooth error's RMS over 8×8 blocks is up to about this many times its cut norm.
_RMS_PER_CUT = 3
#: A gap that falls more slowly than n to this power, half the slowest rate of the theorems, is
#: not taken to vanish.
_SLOWEST_RATE = -1 / 4
_FEWEST_REPLICAS = 3


class Judgement(NamedTuple):
    """The verdict, a sentence that says why, and the numbers behind it."""

    verdict: str
    reason: str
    statistics: dict[str, float]
    #: What further runs should lower, given their counts; None if they would change nothing.
    error: Callable[[Array], float] | None = None

    @property
    def is_close(self) -> bool:
        """Whether it is unresolved, but so narrowly that halving the noise may settle it."""
        bound, margin = self.statistics["floor_bound"], self.statistics["floor_margin"]
        is_doubtful = self.statistics["floor_z"] > _DOUBTFUL
        return self.verdict == "unresolved" and (bound < 1.5 * margin or is_doubtful)


def judge(evidence: Evidence) -> Judgement:
    """Bound the floor, test whether there is one, and decide."""
    n, gap, error = evidence.sizes[-1], evidence.gaps[-1].mean(), evidence.error
    margin = _margin(evidence)
    the_error, the_gap = f"reference's error of {error:.2g}", f"the gap of {gap:.2g} at n = {n}"
    numbers = dict.fromkeys(["floor", "floor_bound", "floor_z", "slowness_z"], math.nan)
    numbers["floor_margin"] = margin
    too_few = evidence.is_random and evidence.gaps.shape[1] < _FEWEST_REPLICAS
    if not too_few:
        (floors, cautious), details = evidence.floors(), evidence.detail_floors()
        bounds = [floor.upper(_BOUND) + _MODEL_IN_BOUND * floor.model_error for floor in floors]
        known = _RMS_PER_CUT * error + evidence.excused
        numbers |= {
            "floor": math.sqrt(max(0, *(floor.square for floor in floors))),
            "floor_bound": float(np.hypot(bounds, details).max()),
            "floor_z": _z_score(cautious, evidence.rounding + known),
            "slowness_z": _z_score(cautious, evidence.rounding),
        }

    if max(evidence.gaps[-1].max(), error) <= evidence.rounding:
        return Judgement("converges", f"The gap at n = {n} is zero, up to rounding.", numbers)
    if not error <= gap / 3:
        reason = f"The {the_error} is over a third of {the_gap}. Pass a more accurate limit."
        return Judgement("unresolved", reason, numbers)
    if too_few:
        reason = f"It takes {_FEWEST_REPLICAS} replicas to tell a bias from noise."
        return Judgement("unresolved", reason, numbers)
    suspicion = max(_z_score(floors, evidence.rounding + known), numbers["floor_z"])
    verdict, reason = _decide(evidence, numbers, suspicion, float(details.max()))
    # Each look is a chance to err, so an early one must pass its threshold with room to spare.
    is_small = numbers["floor_bound"] <= min(0.7 * margin, gap) and numbers["floor"] <= margin / 4
    settled = is_small or numbers["floor_z"] > 2 * _CLEAR
    worst, counts = int(np.argmax(bounds)), np.array([len(runs) for runs in evidence.differences])
    # Sizes may be too small for any number of runs. The replicas alone cannot show that.
    is_hopeless = (
        counts.max() > evidence.gaps.shape[1]
        and floors[worst].expected_error(1e9 * counts) > margin**2
        and numbers["floor_z"] < 0
    )
    if settled or is_hopeless or not evidence.is_random:
        return Judgement(verdict, reason, numbers)
    return Judgement(verdict, reason, numbers, partial(_error, floors[worst], cautious[worst]))


def _error(best: Floor, cautious: Floor, counts: Array) -> float:
    """The cautious estimate's error is about ten times the other's, so this serves both alike."""
    return best.expected_error(counts) + cautious.expected_error(counts) / 10


def _margin(evidence: Evidence) -> float:
    """The size under which a floor counts as small.

    So that distant walls excuse nothing, it is at most a few times the gap.
    """
    n, gaps = evidence.sizes[-1], evidence.gaps.mean(axis=1)
    share, gap = small_floor(n), (gaps * evidence.sizes).max() / n
    return min(share * evidence.scale, _RMS_PER_CUT * gap)


def _z_score(floors: list[Floor], allowance: float) -> float:
    return max(floor.z_score(allowance + _MODEL_IN_TEST * floor.model_error) for floor in floors)


def _decide(
    evidence: Evidence, numbers: dict[str, float], suspicion: float, detail: float
) -> tuple[str, str]:
    floor, bound, margin, z = (numbers[f"floor{x}"] for x in ("", "_bound", "_margin", "_z"))
    n, gap, (rate, fastest, _) = evidence.sizes[-1], evidence.gaps[-1].mean(), evidence.rate
    score = f"z = {z:.1f}" if math.isfinite(z) else "in runs without noise"
    at_most = f"(floor_bound = {bound:.2g})"
    remedy = "Add replicas or larger sizes." if evidence.is_random else "Add larger sizes."
    if z > _CLEAR:
        return "does not converge", f"A floor of {floor:.2g} stays as n grows, {score} {at_most}."
    if suspicion > _DOUBTFUL or _LARGEST_ESTIMATE * margin < floor <= bound <= margin:
        return "unresolved", f"There may be a floor of {floor:.2g} {at_most}. {remedy}"
    if bound > margin and detail > margin / 2:
        return "unresolved", (
            f"A bias of {detail:.2g} stays in detail finer than 8x8 blocks {at_most}. The limit is "
            "wrong there, or its cells are too coarse."
        )
    if bound > margin and numbers["slowness_z"] > _CLEAR:
        return "unresolved", (
            f"A bias of {floor:.2g} stays {at_most}, but the reference's error or rounding could "
            "explain it. Pass a more accurate limit, or add larger sizes."
        )
    if not bound <= margin:
        return "unresolved", (
            f"A floor could hide {at_most}, and it takes a bound of {margin:.2g} to converge. "
            f"{remedy}"
        )
    if (widening := evidence.lasting_widening) > gap:
        return "unresolved", (
            f"No floor shows yet {at_most}, but step does not tend to 0, and clipping widens the "
            f"box by {widening:.2g}, more than the gap. Let step shrink with n."
        )
    if not np.fmin(rate, fastest) < _SLOWEST_RATE or not evidence.spread_rate < _SLOWEST_RATE:
        return "unresolved", (
            f"No floor shows in the mean {at_most}, but the gap falls only like n^{rate:.2f}. "
            f"{remedy}"
        )
    return "converges", (
        f"Any floor is under floor_bound = {bound:.2g}, and the gap of {gap:.2g} at n = {n} is "
        f"falling like n^{rate:.2f}."
    )
