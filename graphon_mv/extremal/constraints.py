"""Reading the argument ``subject_to``."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from graphon_mv import checks
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.objective import Objective, as_sum

_FORM = "(R, value) or (R, (lo, hi)), as in [(edge(), 0.6), (triangle(), (None, 0.2))]"


class Constraint(NamedTuple):
    """lo ≤ R ≤ hi. A side may be infinite, and an equality has lo = hi."""

    objective: Objective
    lo: float
    hi: float

    def forbids(self) -> bool:
        """Whether it forbids motifs: a sum of their densities must be 0."""
        total = as_sum(self.objective)
        is_sum = all(scale > 0 and isinstance(term, HomDensity) for scale, term in total.terms)
        return is_sum and self.hi == total.constant

    def __str__(self) -> str:
        if self.lo == self.hi:
            return f"{self.objective} = {self.lo:.12g}"
        if self.hi == math.inf:
            return f"{self.objective} >= {self.lo:.12g}"
        return f"{self.lo:.12g} <= " * (self.lo > -math.inf) + f"{self.objective} <= {self.hi:.12g}"


def read_constraints(subject_to: Any) -> list[Constraint]:
    """From a list of pairs, a mapping, or one pair."""
    if isinstance(subject_to, Mapping):
        subject_to = subject_to.items()
    if not isinstance(subject_to, Iterable | None):
        raise TypeError(f"subject_to must list pairs {_FORM}, got {checks.brief(subject_to)}.")
    pairs = [] if subject_to is None else list(subject_to)
    if len(pairs) == 2 and isinstance(pairs[0], Objective):
        pairs = [pairs]
    return [_constraint(f"subject_to[{k}]", pair) for k, pair in enumerate(pairs)]


def _constraint(name: str, pair: Any) -> Constraint:
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], Objective)):
        raise TypeError(f"{name} must be a pair {_FORM}, got {checks.brief(pair)}.")
    objective, target = pair
    if not isinstance(target, list | tuple) and not getattr(target, "ndim", 0):
        value = checks.number(f"The value in {name}", target)
        return Constraint(objective, value, value)
    if len(target) != 2:
        raise ValueError(f"{name} must be a pair {_FORM}, got {checks.brief(pair)}.")
    lo, hi = (
        free if side is None or side == free else checks.number(f"A bound in {name}", side)
        for side, free in zip(target, (-math.inf, math.inf), strict=True)
    )
    if lo > hi:
        raise ValueError(f"{name} has lo = {lo:g} above hi = {hi:g}. Exchange them.")
    return Constraint(objective, lo, hi)
