"""From a graphon or a result that is nearly at rest to the state at rest itself."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import CallError, EngineLimitError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Dirac
from graphon_mv.graphons.step import block_widths
from graphon_mv.limit.labels.averaging import start_on
from graphon_mv.limit.labels.grids import reads_labels
from graphon_mv.limit.probe.refusals import refuse_hidden_entrywise_terms
from graphon_mv.limit.request import Request
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import DEFAULT_RESOLUTION, Problem, require_problem
from graphon_mv.response.frozen import coefficients_at
from graphon_mv.response.newton import newton
from graphon_mv.response.states import GibbsState, State, classes_on, kind_for, spans_of

#: A state counts as near rest within this share of the box: twice `solve_limit`'s tolerance.
NEAR = 2e-3
#: The same once its cells have been changed.
MOVED = 0.15
#: The rates come from differences of the forces, which keep about ten digits.
FINEST_TOLERANCE = 1e-9
#: Blocks that are this close, as a share of the box, are one block.
_SAME = 1e-7
#: Among more blocks than this, those that are within `NEAR` of each other are one.
_MANY = 12
#: The most moments in all: 100 blocks with one feature, which take minutes.
MOST_UNKNOWNS = 5050


def require_steady(problem: Any, user: str) -> Problem:
    """Refuse a problem whose states at rest ``user`` does not cover."""
    diffusion = require_problem(problem).diffusion
    if diffusion.is_zero:
        raise ValueError(f"{user} needs sigma > 0, got 0. Take a small sigma.")
    changing = [each.name for each in problem.coefficients if each.reads_time]
    if diffusion.constant is None and not diffusion.depends_on_entry:
        cells = problem.cells()
        gamma = torch.from_numpy(cells.unpack(problem.initial.means(*cells.labels)))
        if diffusion.reads_time(gamma):
            changing.append("sigma")
    if changing:
        raise ValueError(
            f"{user} needs an equation that does not change in time, but {changing[0]} reads t. "
            "Give it the form that it has at late times."
        )
    return problem


def tells_labels_apart(problem: Problem, observed: Mapping[str, Objective]) -> bool:
    """Whether a function reads the labels. One that has no limit is refused."""
    refuse_hidden_entrywise_terms(problem, observed=observed.values(), horizon=1)
    return reads_labels(problem, Request(np.ones(1), NEAR, 0, {**problem.observed, **observed}))


def cells_for_labels(problem: Problem) -> int | None:
    """The resolution for a function that reads the labels, unless the start has enough blocks."""
    own = problem.cells().size
    return own * -(-DEFAULT_RESOLUTION // own) if own < DEFAULT_RESOLUTION else None


class Rest(NamedTuple):
    """A state at rest, on blocks of which no two are alike."""

    state: State
    #: The state's block for each block that was given.
    block: Array

    def unpack(self, packed: Array) -> Array:
        """Values on the state's cells, along the last axis, as kernels on the given blocks."""
        return packed[..., self.state.cells.index[np.ix_(self.block, self.block)]]


class Given(NamedTuple):
    """The moments of a state that is said to be at rest."""

    problem: Problem
    cells: Cells
    moments: Tensor
    #: Whether a function reads the labels, so that like blocks are not one block.
    is_labelled: bool
    #: How far from it the state at rest may be, as a share of the box.
    reach: float

    @classmethod
    def of(cls, problem: Problem, resolution: int | None, is_labelled: bool) -> Self:
        """The start of ``problem``."""
        start, law = start_on(problem, resolution), problem.initial
        values, weights = (torch.tensor(part) for part in start.atoms(32))
        moments = [(phi(values) * weights).sum(dim=1) for phi in problem.drift.features]
        reach = NEAR + 4 * (law.error + law.label_error * is_labelled) / problem.width
        return cls(problem, start.cells, torch.stack(moments), is_labelled, reach)

    def resampled(self, size: int, reach: float) -> Self:
        """The same on ``size`` equal cells a side, with another ``reach``."""
        if self.problem.initial.widths is None:
            return self.of(self.problem, size, self.is_labelled)._replace(reach=reach)
        cells = Cells(block_widths(None, size))
        moments = self.moments[:, self.cells.at(*cells.labels)]
        return self._replace(cells=cells, moments=moments, reach=reach)

    def polished(self, tolerance: float) -> Rest | None:
        """The state at rest within reach, if there is one."""
        given, block = self._merged(_SAME)
        if given.cells.size > _MANY:
            given, coarser = given._merged(NEAR / 2)
            block = coarser[block]
        kind, unknowns, size = kind_for(self.problem), given.moments.numel(), given.cells.size
        if unknowns > MOST_UNKNOWNS:
            raise EngineLimitError(
                f"The state has {size} blocks that differ, which is too many for growth rates.",
                "Lower resolution.",
            )
        forces = unknowns if kind is GibbsState else 20 * given.cells.count
        checks.require_memory(100 * forces * unknowns, f"resolution={size}", "Lower it.")
        gamma = self.moments[0, self.cells.index].numpy()

        def distance(state: State) -> float:
            gap = Rest(state, block).unpack(state.moments[0].numpy()) - gamma
            return float(np.abs(gap).max()) / self.problem.width

        guess = kind.near(classes_on(self.problem, given.cells), given.moments, tolerance)
        if len(given.moments) > 1 and isinstance(self.problem.initial, Dirac):
            guess = _with_other_moments(guess)
        state = newton(guess, lambda state: distance(state) > self.reach + 0.05)
        return None if state is None or distance(state) > self.reach else Rest(state, block)

    def _merged(self, same: float) -> tuple[Self, Array]:
        """The same with like blocks joined, and where each old block went."""
        cells, shares = self.cells, self.moments / spans_of(self.problem)[:, None]
        if not self.is_labelled:
            rows = shares[:, cells.index].transpose(0, 1).flatten(1)
            first_alike = (torch.cdist(rows, rows, math.inf) <= same).numpy().argmax(axis=1)
            kept, block = np.unique(first_alike, return_inverse=True)
            joined = Cells(np.bincount(block, cells.widths))
            moments = self.moments[:, joined.pack(cells.index[np.ix_(kept, kept)])]
            with suppress(CallError):  # A function may work at one size only.
                coefficients_at(classes_on(self.problem, joined), moments, moments[0, :1])
                return self._replace(cells=joined, moments=moments), block
        return self, np.arange(cells.size)


def _with_other_moments(state: State) -> State:
    """A graphon tells only Γ. Gauss and Newton's method finds the other moments, holding Γ."""
    gamma, firmness = state.moments[0], 1e3
    for _ in range(30):
        pins = firmness * torch.block_diag(*state.moves[:, :1])
        misses = firmness * (state.moments[0] - gamma) / state.spans[0]
        step = torch.linalg.lstsq(
            torch.vstack([state.jacobian, pins]), torch.cat([state.residual, misses])
        ).solution
        if not (size := float(step.abs().max())) > state.tolerance:
            break
        state = state.with_unknowns(state.unknowns.flatten() - step * min(1, state.trust / size))
    return state
