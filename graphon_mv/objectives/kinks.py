"""Derivatives from inside a box.

At the kink of ``abs`` or ``relu`` autograd gives the slope 0. An entry on a wall can only move
inwards, so if the kink is on that wall, the slope that it feels is the one-sided one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from graphon_mv.errors import CallError
from graphon_mv.objectives.evaluation import Kernels, Partials, Weight
from graphon_mv.objectives.features import IDENTITY, Feature, UserFeature
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.objective import AtMean, Objective, Sum, as_sum

Walls = tuple[float, float]


def just_inside(x: Tensor, box: Walls, ulps: int = 8) -> Tensor:
    """``x``, kept far enough from the walls that a few roundings do not put it back on one."""
    lo, hi = box
    gap = min(ulps * torch.finfo(x.dtype).eps * max(abs(lo), abs(hi)), 1e-3 * (hi - lo))
    return x.clamp(lo + gap, hi - gap)


def has_kink_on_wall(feature: Feature, box: Walls) -> bool:
    """Whether φ′ on a wall differs from its limit from inside."""
    like = torch.empty(1, dtype=torch.float64)
    return isinstance(feature, UserFeature) and _jumps(feature.slope, like, box)


def feature_on_box(feature: Feature, box: Walls) -> Feature:
    """An equal feature, whose slope on the walls is the one from inside."""
    return _FeatureOnBox(feature, box) if has_kink_on_wall(feature, box) else feature


def objective_on_box(objective: Objective, box: Walls) -> Objective:
    """An equal objective, whose partials where Γ is on a wall are those from inside."""
    if not _applies_user_code_to_gamma(objective):
        return objective
    total = as_sum(objective)
    terms = [
        (scale, _TermOnBox(term, box) if _applies_user_code_to_gamma(term) else term)
        for scale, term in total.terms
    ]
    return Sum(terms, total.constant)


def _applies_user_code_to_gamma(objective: Objective) -> bool:
    return any(
        isinstance(part, Functional)
        or (isinstance(part, AtMean) and UserFeature in map(type, part.parts[0].features))
        for part in objective.walk()
    )


def _jumps(slope: Callable[[Tensor], Tensor], like: Tensor, box: Walls) -> bool:
    """Whether ``slope`` changes far more in leaving a wall than in going as far again."""
    for wall in box:
        on, near, further = (
            slope(just_inside(torch.full_like(like, wall), box, ulps)) for ulps in (0, 8, 16)
        )
        smooth = 10 * (further - near).abs().max() + 1e-6 * near.abs().max()
        if on.isfinite().all() and (on - near).abs().max() > smooth:
            return True
    return False


@dataclass(frozen=True, eq=False, repr=False)
class _FeatureOnBox(Feature):
    feature: Feature
    box: Walls

    def __call__(self, x: Tensor) -> Tensor:
        return self.feature(x)

    def slope(self, x: Tensor) -> Tensor:
        return self.feature.slope(just_inside(x, self.box))

    def __eq__(self, other: object) -> bool:
        return self.feature == (other.feature if isinstance(other, _FeatureOnBox) else other)

    def __hash__(self) -> int:
        return hash(self.feature)

    def __repr__(self) -> str:
        return repr(self.feature)


class _TermOnBox(Objective):
    """It looks for a kink on its first use, since a function may work at one size only."""

    def __init__(self, term: Objective, box: Walls) -> None:
        self.parts, self.features, self.precedence = (term,), term.features, term.precedence
        self._box = box
        self._kinked: bool | None = None if IDENTITY in term.features else False

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self.parts[0].evaluate(kernels)

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        term, moments = self.parts[0], {f: kernels.moments[f] for f in self.features}
        if self._kinked is None:

            def slope(gamma: Tensor) -> Tensor:
                return term.partials_at(moments | {IDENTITY: gamma}, kernels.widths)[IDENTITY]

            try:
                self._kinked = _jumps(slope, moments[IDENTITY], self._box)
            except CallError:  # It is undefined on a wall, which Γ need never reach.
                self._kinked = False
        if self._kinked:
            moments[IDENTITY] = just_inside(moments[IDENTITY], self._box)
            kernels = Kernels(moments, kernels.widths, kernels.vertices)
        term.add_partials(kernels, weight, partials)

    def __repr__(self) -> str:
        return repr(self.parts[0])
