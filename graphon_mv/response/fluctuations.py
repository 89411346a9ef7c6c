"""How far a finite system strays from the limit: the central limit theorem for an objective."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks, parameters
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, warn_of_accuracy
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, Call
from graphon_mv.limit.labels.grids import Grids, needs_equal_cells, reads_labels
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms
from graphon_mv.limit.refinement import Refined, refine, richardson_factor
from graphon_mv.limit.request import Request
from graphon_mv.limit.start import Start, on_own_blocks
from graphon_mv.problem import Problem
from graphon_mv.response.readers import LeafReader
from graphon_mv.response.tape import Tape, Tapes, require_evolution
from graphon_mv.response.variances import variances
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch

_NAMES = "mean", "entry_variance", "label_variance"
_LABELS = "random", "grid"
_DEFAULT_TOLERANCE, _FINEST_TOLERANCE = 1e-3, 1e-7
#: The engine's tolerance over that of the variances. On triangle - edge from `ripple`, its first
#: two tapes then agree well enough.
_ENGINE_SHARE = 0.03
#: Cells a side for a start that is a function. Each has about 1.5 times the one before.
_SIZES = 8, 12, 18, 26, 38, 58, 86
#: A variance below this share of the observable's largest is judged beside that share.
_SMALL = 1e-3
#: V′ costs two calls of a user's function of the matrix for each block, so it ends at this many.
_MOST_BLOCKS, _MOST_VERTICES = 128, 1000


class _Estimate(NamedTuple):
    """The mean, V and V′ on some cells, and their errors, in shape (3, observable, time)."""

    values: Array
    errors: Array
    resolution: int


@plain_torch()
@torch.inference_mode(False)
def fluctuations(
    problem: Problem,
    times: Any,
    *,
    observe: Any = None,
    labels: str = "random",
    tolerance: float | None = None,
) -> xr.Dataset:
    """The variance of F(W⁽ⁿ⁾(t)) for large n: V/n² on grid labels, and V/n² + V′/n on random ones.

    V comes from the noise and from the start's law. It is usually far below the sum of the entries'
    own variances, since the mean field pulls a fluctuation back.

    Parameters
    ----------
    problem : Problem
    times : number or increasing sequence
    observe : mapping, optional
        Names for the objectives F. By default the problem's own, as ``"objective"``.
    labels : {"random", "grid"}
        ``"grid"`` leaves V′ out, which saves much time if a function of yours reads a matrix.
    tolerance : float, optional
        For the relative error of each variance. By default 10⁻³.

    Returns
    -------
    xarray.Dataset
        Over (observable, time): ``mean``, the limit of F; ``entry_variance``, V; and
        ``label_variance``, V′. Each has an ``_error``, and the attribute ``estimated_error`` is the
        largest relative one. V′ is NaN if a function of yours notices the order of the vertices,
        or reads a matrix of over 128 blocks.

    Examples
    --------
    >>> problem = Problem(triangle() - edge(), 0.5, sigma=0.25, box=(0, 1))
    >>> clt = fluctuations(problem, 1, observe={"triangles": triangle()})
    >>> standard_deviation = clt["entry_variance"] ** 0.5 / 128  # At n = 128.
    """
    call = Call(problem, times, FINE_TOLERANCE, resolution=None, tolerance=None, observe=observe)
    require_evolution(call, "fluctuations")
    goal = _DEFAULT_TOLERANCE if tolerance is None else checks.positive("tolerance", tolerance)
    if not _FINEST_TOLERANCE <= goal < 1:
        raise ValueError(
            f"tolerance is relative, and from {_FINEST_TOLERANCE:g} to below 1, got {tolerance}."
        )
    is_random = checks.choice("labels", labels, _LABELS) == "random"
    observed = {name: call.request.observed[name] for name in observe or problem.observed}
    if not observed:
        raise ValueError("problem has no objective. Pass observe={'edges': edge()}, or others.")
    # The problem's own objective stays among them here, since it too has a say in the cells.
    request = replace(call.request, tolerance=_ENGINE_SHARE * min(goal, 0.01))
    refuse_hidden_entrywise_terms(
        problem, None, "cpu", observed=request.observed.values(), horizon=request.times[-1]
    )
    is_ordered = reads_labels(problem, request)
    estimate = partial(
        _on_cells, problem, request, list(observed), goal, is_random and not is_ordered
    )
    if problem.initial.widths is not None and not is_ordered:
        found = estimate(on_own_blocks(problem))
    else:
        found = _on_finer_cells(estimate, _starts(Grids(problem, request, call.labels, goal)), goal)
    if (error := _relative(found.errors[1:], found.values[1:])) > goal:
        account = f"{found.resolution} cells a side leave a relative error of {error:.2g}."
        if tolerance is not None:
            raise EngineLimitError(f"tolerance={goal:g} is out of reach: {account}", "Loosen it.")
        warn_of_accuracy(f"estimated_error is larger than usual: {account}")

    dims = "observable", "time"
    variables = {name: (dims, values) for name, values in zip(_NAMES, found.values, strict=True)}
    variables |= {f"{n}_error": (dims, e) for n, e in zip(_NAMES, found.errors, strict=True)}
    attrs = provenance(
        "fluctuations",
        problem,
        observe=", ".join(f"{name}={term}" for name, term in observed.items()),
        resolution=found.resolution,
        tolerance=goal,
        estimated_error=error,
    )
    return xr.Dataset(variables, {"observable": list(observed), "time": request.times}, attrs)


def predicted_variance(result: xr.Dataset, n: Any, labels: str) -> xr.DataArray:
    """The variance at ``n`` vertices, from a result of `fluctuations`."""
    if checks.choice("labels", labels, _LABELS) == "grid":
        return result["entry_variance"] / n**2
    if result["label_variance"].isnull().any():
        raise ValueError(
            "labels='random' needs label_variance, which is NaN: it was left out, or a function "
            f"notices the order of the vertices or has over {_MOST_BLOCKS} blocks. Use 'grid'."
        )
    return result["entry_variance"] / n**2 + result["label_variance"] / n


def _on_cells(
    problem: Problem,
    request: Request,
    names: list[str],
    goal: float,
    has_labels: bool,
    start: Start,
) -> _Estimate:
    """The block model on the cells of ``start``, to half of the ``goal``."""
    cells, times = start.cells, request.times
    checks.require_memory(
        8 * 200 * cells.count * (len(names) * len(times) + 10),
        f"{len(names)} observables at {len(times)} times on {cells.size} blocks",
        "Ask for fewer times, or coarsen initial.",
    )
    tapes = Tapes(MeanField(problem, cells, start=start), request)
    solution, observed = tapes.solution, [request.observed[name] for name in names]
    refuse_along_path(problem, cells, times, solution.fields["gamma"], observed, "cpu")
    has_weights = not needs_equal_cells(problem, request)
    has_labels &= has_weights or cells.size <= _MOST_BLOCKS
    # One vertex among N gives a slope to about 5/N². N grows, so that the gap shows that too.
    vertices = (int(min(3.2 * 1.5**k / goal**0.5, _MOST_VERTICES)) * has_labels for k in count())

    def answer(tape: Tape) -> Array:
        with parameters.read_by(LeafReader()):
            return variances(tapes.classes, times, observed, has_weights, next(vertices), tape)

    runs = tapes.refined(answer, lambda coarse, fine: _relative(fine - coarse, fine), goal / 2)
    assert solution.errors
    means, errors = (
        [table[name] for name in names] for table in (solution.values, solution.errors)
    )
    values = np.array([means, *runs.fine.clip(min=0)])
    gaps = np.abs(runs.fine - runs.coarse)
    gaps[1] += runs.fine[1] * (0 if has_weights else 5 / _MOST_VERTICES**2)
    return _Estimate(values, np.array([errors, *gaps]), cells.size)


def _starts(grids: Grids) -> Iterator[Start]:
    """The start on ever finer cells, from the first that see it well or the last but two."""
    size = 0
    for grid in (grids.grid(grids.best_rule, wanted) for wanted in _SIZES):
        is_resolved = grids.crossing_jump or grids.survey.resolves(grid.cells)
        is_good = is_resolved and grids.start_error(grid) <= grids.goal
        is_due = size or is_good or grid.cells.size >= _SIZES[-3]
        if is_due and grid.cells.size >= 1.3 * size:
            size = grid.cells.size
            yield grids.start(grid.cells)


def _on_finer_cells(
    estimate: Callable[[Start], _Estimate], starts: Iterator[Start], goal: float
) -> _Estimate:
    """The first estimate that is close to the one before, with their gap among its errors."""

    def finer(_: Refined[_Estimate]) -> _Estimate | None:
        return None if (start := next(starts, None)) is None else estimate(start)

    def error(coarse: _Estimate, fine: _Estimate) -> float:
        gaps.append(_relative((fine.values - coarse.values)[1:], fine.values[1:]))
        return factor() * gaps[-1]

    def factor() -> float:
        # An error that falls like 1/m is twice the gap. That is assumed until a ratio shows.
        return richardson_factor(gaps, 3) if len(gaps) > 1 else 2

    gaps: list[float] = []
    runs = refine(estimate(next(starts)), finer, error, goal / 2)
    from_labels = factor() * np.abs(runs.fine.values - runs.coarse.values)
    return runs.fine._replace(errors=runs.fine.errors + from_labels)


def _relative(errors: Array, values: Array) -> float:
    """The largest error of V or V′ over its size, in arrays of shape (2, observable, time)."""
    known = slice(1 if np.isnan(values[1]).all() else 2)
    errors, values = np.abs(errors[known]), np.abs(values[known])
    # The second floor is for an observable that does not move at first order, where V is rounding.
    floors = _SMALL * values[0].max(axis=-1, keepdims=True) + 1e-20
    return float((errors / np.maximum(values, floors)).max())
