"""From a graphon or a result that is nearly at rest to the state at rest itself."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import CallError, EngineLimitError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.limit.start import Start
from graphon_mv.problem import Problem, require_problem
from graphon_mv.response.states import GeneralState, State, classes_on, kind_for, spans_of

#: A state counts as near rest within this share of the box: twice `solve_limit`'s tolerance.
NEAR = 2e-3
#: The rates come from differences of the forces, which keep about ten digits.
FINEST = 1e-9
#: Blocks that are this close, as a share of the box, are one block.
_SAME = 1e-7
#: Among more blocks than this, those that are within `NEAR` of each other are one.
_MANY = 12
#: The most moments in all: 100 blocks with one feature, which take minutes.
_MOST_UNKNOWNS = 5050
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


G, Run = TypeVar("G", bound=Guess), TypeVar("Run")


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


def to_tolerance(
    first: Run, finer: Callable[[Run], Run | None], gap: Callable[[Run, Run], float], goal: float
) -> Refined[Run]:
    """Go up the levels until two agree within ``goal``, or refuse."""

    def following(so_far: Refined[Run]) -> Run:
        gaps = [math.inf] * 4 + so_far.errors
        is_stuck = len(so_far.errors) == _MOST_LEVELS or gaps[-1] > gaps[-4] / 2
        if is_stuck or (run := finer(so_far.fine)) is None:
            raise EngineLimitError(
                f"Ever finer growth rates still differ by {min(gaps):.2g}, past the tolerance "
                f"{goal:.2g}: the problem is too rough at this state, or its noise too small.",
                "Loosen tolerance.",
            )
        return run

    return refine(first, following, gap, goal)


def require_steady(problem: Any, user: str) -> Problem:
    """Refuse a problem whose states at rest ``user`` does not cover."""
    diffusion = require_problem(problem).diffusion
    if diffusion.is_zero:
        raise ValueError(f"{user} needs sigma > 0, got 0. Take a small sigma.")
    changing = [each.name for each in problem.coefficients if each.reads_time]
    if diffusion.constant is None and not diffusion.depends_on_entry:
        cells = problem.cells()
        gamma = torch.from_numpy(cells.unpack(problem.initial.means(*cells.labels)))
        try:  # The object supports nothing, so this fails if σ reads the time.
            diffusion.sampled(object(), gamma)
        except Exception:
            changing.append("sigma")
    if changing:
        raise ValueError(
            f"{user} needs an equation that does not change in time, but {changing[0]} reads t. "
            "Give it the form that it has at late times."
        )
    return problem


class Rest(NamedTuple):
    """A state at rest, on blocks of which no two are alike."""

    state: State
    #: The state's block for each block that was given.
    block: Array

    def unpack(self, packed: Array) -> Array:
        """Values on the state's cells, along the last axis, as kernels on the given blocks."""
        return packed[..., self.state.cells.index[np.ix_(self.block, self.block)]]


def moments_of(problem: Problem, start: Start) -> Tensor:
    """Mₖ = E φₖ(X) for the laws of ``start``."""
    values, weights = (torch.tensor(part) for part in start.atoms(32))
    return torch.stack([(phi(values) * weights).sum(dim=1) for phi in problem.drift.features])


def polish(
    problem: Problem, cells: Cells, moments: Tensor, tolerance: float, reach: float, merge: bool
) -> Rest | None:
    """The state at rest within ``reach`` of ``moments``, a share of the box, if there is one.

    With ``merge``, blocks that are alike become one.
    """
    block, given = np.arange(cells.size), moments[0, cells.index]
    if merge:
        cells, moments, block = _merged(problem, cells, moments, _SAME)
    if merge and cells.size > _MANY:
        cells, moments, coarser = _merged(problem, cells, moments, NEAR / 2)
        block = coarser[block]
    if moments.numel() > _MOST_UNKNOWNS:
        raise EngineLimitError(
            f"The state has {cells.size} blocks that differ, which is too many for growth rates.",
            "Find it with a lower resolution.",
        )
    kind = kind_for(problem)
    forces = moments.numel() if kind is not GeneralState else 20 * cells.count
    checks.require_memory(
        100 * forces * moments.numel(), f"A state of {cells.size} blocks", "Lower the resolution."
    )

    def distance(state: State) -> float:
        gamma = Rest(state, block).unpack(state.moments[0].numpy())
        return float(np.abs(gamma - given.numpy()).max()) / problem.width

    guess = kind.near(classes_on(problem, cells), moments, tolerance)
    state = newton(guess, lambda state: distance(state) > reach + 0.05)
    return None if state is None or distance(state) > reach else Rest(state, block)


def _merged(
    problem: Problem, cells: Cells, moments: Tensor, same: float
) -> tuple[Cells, Tensor, Array]:
    """The cells and the moments with like blocks joined, and where each old block went."""
    rows = (moments / spans_of(problem)[:, None])[:, cells.index].transpose(0, 1).flatten(1)
    kept, block = np.unique(
        (torch.cdist(rows, rows, math.inf) <= same).numpy().argmax(1), False, True
    )
    joined = Cells(np.bincount(block, cells.widths))
    on_joined = moments[:, joined.pack(cells.index[np.ix_(kept, kept)])]
    try:
        field = classes_on(problem, joined).field
        field.partials(on_joined), field.sigma(0, on_joined[0])
        if not problem.drift.is_gradient:
            field.added_drift(0, on_joined[0, :, None], on_joined[0])
    except CallError:  # A function that works at one size only.
        return cells, moments, np.arange(cells.size)
    return joined, on_joined, block
