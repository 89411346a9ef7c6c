"""Newton's method for a state at rest, and its refinement level by level."""

import math
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.refinement import Refined, Run, refine

_MOST_LEVELS = 7


class Guess(Protocol):
    """What Newton's method needs, which a `State` has."""

    unknowns: Tensor
    residual: Tensor
    tolerance: float
    trust: float

    @property
    def jacobian(self) -> Tensor: ...

    def with_unknowns(self, unknowns: Tensor) -> Self: ...


G = TypeVar("G", bound=Guess)


def newton(
    guess: G, strays: Callable[[G], bool] | None = None, most: int = 40, slack: float = 1e-5
) -> G | None:
    """The root near ``guess``; None if it takes over ``most`` steps, or one of them ``strays``.

    A residual of ``slack`` tolerances will do, since at a fold rounding may leave no root at all.
    """
    factors, last, tolerance = None, math.inf, guess.tolerance
    for _ in range(most):
        if guess.residual.abs().max() <= slack * tolerance:
            return guess
        step = factors and torch.linalg.lu_solve(*factors, guess.residual[:, None])
        if step is None or step.abs().max() > last / 20:  # The old Jacobian no longer serves.
            factors = torch.linalg.lu_factor_ex(guess.jacobian)[:2]
            step = torch.linalg.lu_solve(*factors, guess.residual[:, None])
        size = float(step.abs().max())
        if size <= 1e-4 * tolerance or 0.9 * last < size <= tolerance / 10:  # That is rounding.
            return guess
        if not math.isfinite(size):
            break
        unknowns = guess.unknowns.flatten() - step[:, 0] * min(1, guess.trust / size)
        guess, last = guess.with_unknowns(unknowns), size
        if strays and strays(guess):
            break
    return None


def refine_levels(
    first: Run, finer: Callable[[Run], Run | None], gap: Callable[[Run, Run], float], goal: float
) -> Refined[Run]:
    """Go up the levels until two agree within ``goal``, or refuse."""

    def following(so_far: Refined[Run]) -> Run:
        gaps = [math.inf] * 4 + so_far.errors
        if len(so_far.errors) == _MOST_LEVELS or gaps[-1] > gaps[-4] / 2:
            raise EngineLimitError(
                f"Ever finer results still differ by {min(gaps):.2g}, past the tolerance "
                f"{goal:.2g}: the problem is too rough at this state, or its noise too small.",
                "Loosen tolerance.",
            )
        if (run := finer(so_far.fine)) is None:
            raise EngineLimitError(
                "The state at rest breaks off: the problem jumps there, or it is not isolated.",
                "Smooth the jump.",
            )
        return run

    return refine(first, following, gap, goal)
