"""The widths of the parts that form from a function start, by bisection on the labels.

A grid rounds each front between two parts to an edge of a cell, and growth rates depend strongly
on that. Tracers feel the mean field without acting on it, so they can close in on a front.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.fokker_planck.solve import solve_once
from graphon_mv.limit.labels.grids import Grids
from graphon_mv.limit.labels.rules import composite, gauss
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.problem import Problem
from graphon_mv.response.rest import MOVED, NEAR, Given, Rest

#: For each level: Gauss nodes a side, the engine's tolerance, and how closely fronts are bracketed.
#: From `ripple`, each level moved the fronts by a few times the bracket of the one before.
_LEVELS = (16, 1e-3, 8e-4), (24, 5e-4, 4e-5), (36, 1e-4, 4e-6), (54, 2e-5, 1e-6), (80, 4e-6, 3e-7)
_TRACERS = 12
#: `Request.most_work` for a run, by its nodes a side. It serves `ripple` down to σ = 0.1.
_WORK_FOR_A_NODE = 0.4
#: How often a run's length may double before the parts have formed.
_MOST_DOUBLINGS = 8


def on_true_parts(problem: Problem, given: Given, rest: Rest) -> Iterator[Given]:
    """``given`` with its cells stretched to ever better widths for the blocks of its ``rest``.

    There are none unless it is a result in which a few parts formed from the start of ``problem``.
    """
    if problem.initial.widths is not None or not given.problem.initial.label_error:
        return
    times = np.array([2 / rest.state.unit])
    request = Request(times, NEAR, observed=problem.observed)
    grids = Grids(problem, request, np.empty(0), NEAR)
    if grids.best_rule is not gauss:  # A function of the matrix has no place for a tracer.
        return
    # Blocks that a late limit still tells apart are alike at rest.
    cells, moments = given.cells, rest.unpack(rest.state.moments.numpy())
    given = given._replace(moments=torch.from_numpy(cells.pack(moments)), reach=MOVED)
    rest = given.polished(rest.state.tolerance) or rest
    if not 1 < (parts := rest.state.cells).size <= cells.size / 4:
        return
    search = _Search(grids, rest, cells)
    with suppress(EngineLimitError):
        search.widths(*_LEVELS[0])  # This one would agree with the next only by luck.
        for level in _LEVELS[1:]:
            stretch = search.widths(*level) / parts.widths
            yield given._replace(cells=Cells(cells.widths * stretch[rest.block]))


class _Search:
    """The present guess at the fronts, and at the part that lies before, between and after them."""

    def __init__(self, grids: Grids, rest: Rest, cells: Cells) -> None:
        self._grids, self._request, self._given = grids, grids.request, (cells, rest.block)
        self._gamma = rest.state.cells.unpack(rest.state.moments[0].numpy())
        brackets = self._bracket(cells.nodes, rest.block)
        self._window, self._doublings = 1.5 * np.diff(brackets).max(), 0

    def widths(self, size: int, tolerance: float, closest: float) -> Array:
        """Those on one grid, with an edge at each front of the guess."""
        survey = self._grids.survey
        breaks = np.unique(np.concatenate([self._fronts, survey.jumps, survey.kinks]))
        cells = composite(gauss, size, breaks)
        own = self._parts[np.searchsorted(self._fronts, cells.nodes)]
        means = np.eye(len(self._gamma))[own] * cells.widths[:, None]
        means /= means.sum(axis=0)
        brackets = (self._fronts[:, None] + [-self._window, self._window]).clip(0, 1)
        known: dict[float, int] = {}
        while np.diff(brackets).max() > closest or not known:
            tracers = np.linspace(brackets[:, 0], brackets[:, 1], _TRACERS + 2)[1:-1].ravel()
            known |= self._fates(cells.with_tracers(tracers), means, tolerance)
            brackets = self._bracket(*map(np.array, zip(*sorted(known.items()), strict=True)))
        self._window = 5 * closest
        given, block = self._given
        is_clear = np.abs(given.nodes[:, None] - self._fronts).min(axis=1) > 1.5 * given.widths
        if (self._parts[np.searchsorted(self._fronts, given.nodes)] != block)[is_clear].any():
            raise EngineLimitError("The start leads to another state.")
        return np.bincount(self._parts, np.diff(self._fronts, prepend=0, append=1))

    def _fates(self, cells: Cells, means: Array, tolerance: float) -> dict[float, int]:
        """The part that each label joins. One label a front may still be undecided."""
        field = MeanField(self._grids.problem, cells)
        apart = np.abs(self._gamma[:, None] - self._gamma).max(axis=2)
        while self._doublings < _MOST_DOUBLINGS:
            times = self._request.times * 2**self._doublings
            most = _WORK_FOR_A_NODE * len(means)
            request = replace(self._request, times=times, tolerance=tolerance, most_work=most)
            run = solve_once(field, request)
            rows = cells.unpack(run.fields["gamma"][0])[:, : len(means)] @ means
            distances = np.abs(rows[:, None] - self._gamma).max(axis=2)
            is_decided = distances.min(axis=1) < apart[apart > 0].min() / 4
            parts = distances.argmin(axis=1)[is_decided]
            is_formed = (~is_decided).sum() <= min(len(self._fronts), _TRACERS // 2)
            if is_formed and len(set(parts)) == len(apart):
                return dict(zip(cells.nodes[is_decided], parts, strict=True))
            self._doublings += 1
        raise EngineLimitError("The start does not come to these parts.")

    def _bracket(self, labels: Array, parts: Array) -> Array:
        """Take the guess from sorted labels, and give the two that enclose each front."""
        before = np.flatnonzero(np.diff(parts))
        brackets = np.column_stack([labels[before], labels[before + 1]])
        self._fronts, self._parts = brackets.mean(axis=1), parts[np.append(before, -1)]
        return brackets
