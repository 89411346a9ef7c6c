"""A user's problems over an interval of a parameter, on one set of cells."""

from functools import lru_cache
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.problem import Problem
from graphon_mv.response.rest import require_steady
from graphon_mv.response.states import classes_on, kind_for

#: The ends are taken this far inside the interval, since a term with the coefficient 0 is dropped.
_INSIDE = 1e-14


class Family:
    """The problems of ``make_problem``, by the *share* of the way from its start to its end."""

    def __init__(self, make_problem: Any, interval: Any) -> None:
        if not callable(make_problem):
            raise TypeError(
                "make_problem must be a function from the parameter to a Problem, as in lambda s: "
                f"Problem(..., sigma=s, ...), got {checks.brief(make_problem)}."
            )
        ends = checks.real_array("interval", interval, decimal=True)
        if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] == ends[1]:
            raise ValueError(
                f"interval must be two different numbers (a, b), got {checks.brief(interval)}."
            )
        self._make, (self.start, self.end) = make_problem, ends.tolist()
        self.range = abs(self.end - self.start)
        for parameter in self.start, self.end, self.parameter(0.5):
            require_steady(self.given(parameter), "continuation")
        self._first = self.given(self.parameter(_INSIDE))
        #: The mean field at a share, once `hold` has set the cells.
        self.classes = lru_cache(8)(self._classes)

    def parameter(self, share: float) -> float:
        """The parameter, which is exact at both ends."""
        return (1 - share) * self.start + share * self.end

    def given(self, parameter: float) -> Problem:
        """The user's problem at a parameter."""
        if not isinstance(problem := self._make(parameter), Problem):
            raise TypeError(f"make_problem must return a Problem, got {checks.brief(problem)}.")
        return problem

    def problem(self, share: float) -> Problem:
        """The problem at a share, refused unless its states have the first one's unknowns."""
        problem = self.given(self.parameter(min(max(share, _INSIDE), 1 - _INSIDE)))
        if len({(kind_for(each), len(each.drift.features)) for each in (problem, self._first)}) > 1:
            raise ValueError(
                "make_problem must give problems with the same entrywise terms, and the same kinds "
                f"of drift and sigma, but gave {self._first} and {problem}."
            )
        return problem

    def hold(self, widths: Array, block: Array, may_move: bool) -> None:
        """Work on these cells, joined by ``block``. The start's own blocks may change in width."""
        self._held, self._block = widths, block
        own = self._first.initial.widths
        self._follows = may_move and own is not None and own.shape == widths.shape

    def widths(self, share: float) -> Array:
        """Those of the cells before they are joined."""
        return self._widths(self.classes(share).problem)

    def _widths(self, problem: Problem) -> Array:
        own: Any = problem.initial.widths
        if self._follows and np.shape(own) == self._held.shape:
            return np.asarray(own)
        if not np.array_equal(own, self._first.initial.widths):  # type: ignore[arg-type]
            raise ValueError(
                "make_problem changes the blocks of the start. Only their widths may change, and "
                "only if resolution is left out."
            )
        return self._held

    def _classes(self, share: float) -> CellClasses:
        problem = self.problem(share)
        return classes_on(problem, Cells(np.bincount(self._block, self._widths(problem))))
