"""Refuse users' functions for which the engines' limit would not be the limit of PNSGD.

The engines hand a function the mean Γ, where PNSGD hands it the noisy entries. The two agree for
averages, such as densities and degrees, but not for a term like ``(W**2).mean()``. As ``x`` they
hand it stacks of unrelated values, where PNSGD hands it one matrix, so it must not mix them.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import RefusalError, UndefinedError, UnsuitableCellsError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_widths, equal_refinement
from graphon_mv.limit.probe import subjects
from graphon_mv.limit.probe.experiments import (
    BLOCKS,
    NUDGE,
    SIZES,
    Experiment,
    base_near,
    bases,
    changes_from_blocks,
    mixes_entries,
)
from graphon_mv.limit.probe.subjects import Function, Subject
from graphon_mv.limit.probe.times import telling_times
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import Problem

_ENTRIES = "depends on single entries, as (W**2).mean() does, so its limit would not be PNSGD's."
_TERM_REMEDY = (
    "Move that term to entrywise() or to features=, or use .at_mean() to take it at Γ anyway."
)
_GAMMA_ENTRIES = (
    "depends on single entries of gamma, as gamma * (1 - gamma) and (gamma**2).mean() do, so its "
    "limit would not be PNSGD's. For the entry's own value use x, the second of the arguments "
    "(t, x, gamma). Read gamma only through averages, such as densities and degrees."
)
_MIXING = (
    "mixes the entries of x, as x.mean(), x @ x and len(x) do. It must act on each by itself, for "
    "x of any shape (..., m, m). Take averages and sizes from gamma: gamma @ gamma / len(gamma)."
)
_SPLITTING = (
    "changes when every cell is split, as W.sum() does, so it has no limit. Divide each sum over "
    "vertices by n, as in W.mean() and W @ W / n, and treat the diagonal like any other entry."
)
#: A path is probed at steps of at most this share of the box, in RMS.
_APART = 0.1
#: For a caller that cannot know how far its system will be run.
_LONG_HORIZON = 1e4
_LABELS = Cells(block_widths(None, BLOCKS))

#: What has passed, and when to probe, by the `Subject.owner`.
_passed: WeakKeyDictionary[object, set[Hashable]] = WeakKeyDictionary()
_known_times: WeakKeyDictionary[object, dict[float, list[float]]] = WeakKeyDictionary()


def refuse_hidden_entrywise_terms(
    problem: Problem,
    cells: Cells | None = None,
    device: torch.device | str = "cpu",
    *,
    observed: Iterable[Objective] = (),
    horizon: float | None = None,
) -> None:
    """Probe the users' terms of the objective and of ``observed``, and b and σ up to ``horizon``.

    A function is refused if it depends on single entries, on the number of cells, or on chance.
    If ``cells`` are the few blocks of the start, it must not depend on the labels either.
    """
    found = subjects.terms(problem, observed, device)
    for function in subjects.functions(problem):
        times = _times(problem, function, horizon, device)
        found += [subjects.function_at(problem, function, t, device) for t in times]
    for subject in found:
        _once(problem, subject, "test graphons", _probe)
    own = problem.initial.widths
    if (
        cells is not None
        and own is not None
        and cells.size == len(own) < SIZES[0]
        and not cells.tracers
    ):
        for subject in found:
            if subject.takes_matrix:
                size = len(equal_refinement(cells.widths, subject.name))
                _once(problem, subject, size, partial(_probe_blocks, size=size))


def refuse_along_path(
    problem: Problem,
    cells: Cells,
    times: Array,
    gamma: Array,
    observed: Iterable[Objective] = (),
    device: torch.device | str = "cpu",
) -> None:
    """Probe near the graphons that a run met: the packed ``gamma``, of shape (time, cells).

    A term may be hidden only there, as in ``(W.mean() - 0.9).relu() * (W**2).mean()``.
    """
    observed = list(observed)
    refuse_hidden_entrywise_terms(problem, None, device, observed=observed, horizon=times[-1])
    found = subjects.terms(problem, observed, device)
    functions = [
        function
        for function in subjects.functions(problem)
        if subjects.function_at(problem, function, 0, device).takes_matrix
    ]
    if not found and not functions:
        return
    values, weights = problem.initial.atoms(*_LABELS.labels, 4)
    path = np.vstack([(values * weights).sum(axis=1), gamma[:, cells.at(*_LABELS.labels)]])
    path = _LABELS.unpack((path - problem.box[0]) / problem.width)
    for t, unit in _spaced(np.append(0, times), path):
        for subject in found + [subjects.function_at(problem, f, t, device) for f in functions]:
            _once(problem, subject, unit.round(2).tobytes(), partial(_probe_near, unit=unit))


def _once(
    problem: Problem, subject: Subject, name: Hashable, test: Callable[[Subject], None]
) -> None:
    """Run ``test``, unless the subject has passed one of this ``name`` before."""
    passed = _passed.setdefault(subject.owner, set())
    if (key := (subject.source, problem.box, name)) not in passed:
        test(subject)
        passed.add(key)


def _times(
    problem: Problem, function: Function, horizon: float | None, device: torch.device | str
) -> list[float]:
    """When to probe. Without a horizon, that of an earlier call stands in, or else a long one."""
    known = _known_times.setdefault(function, {})
    if horizon is None:
        horizon = max(known, default=_LONG_HORIZON)
    if horizon not in known:
        known[horizon] = telling_times(problem, function, horizon, device)
    return known[horizon]


def _spaced(times: Array, path: Array) -> Iterator[tuple[float, Array]]:
    """The ends of a path, and even steps along the straight lines between its graphons."""
    moves = np.sqrt(np.square(np.diff(path, axis=0)).mean(axis=(1, 2)))
    lengths = np.append(0, moves.cumsum())
    for length in np.linspace(0, lengths[-1], 1 + math.ceil(lengths[-1] / _APART)):
        place = np.interp(length, lengths, np.arange(len(path)))
        k = min(int(place), len(path) - 2)
        share = place - k
        t = times[k] + share * (times[k + 1] - times[k])
        yield float(t), path[k] + share * (path[k + 1] - path[k])


def _probe(subject: Subject) -> None:
    tried = 0
    for base in bases():
        with suppress(UndefinedError):
            experiment = Experiment(subject.field, base, alike=not subject.is_term)
            if experiment.is_random():
                raise RefusalError(
                    f"{subject.name} gives another result each time, but the limit needs its mean. "
                    "Use all the data in it, and pass the minibatch to pnsgd as gradient=."
                )
            _require_entrywise(subject, base)
            if subject.takes_matrix or not subject.at_entries:
                if experiment.feels_splitting():
                    raise RefusalError(f"{subject.name} {_SPLITTING}")
                _require_averages(subject, base)
            tried += 1
    if not tried and (subject.takes_matrix if subject.is_term else subject.source == 0):
        raise RefusalError(
            f"{subject.name} is not finite on graphons that span the box, so it cannot be checked "
            "for entrywise terms. Narrow the box to where it is defined."
        )


def _probe_near(subject: Subject, unit: Array) -> None:
    with suppress(UndefinedError):
        _require_entrywise(subject, base := base_near(unit))
        _require_averages(subject, base, scale_at=bases()[0])


def _require_entrywise(subject: Subject, base: Array) -> None:
    if subject.at_entries and mixes_entries(subject.at_entries, base):
        raise RefusalError(f"{subject.name} {_MIXING}")


def _require_averages(subject: Subject, base: Array, scale_at: Array | None = None) -> None:
    def near(base: Array) -> Experiment:
        return Experiment(subject.field, base, scale_at, alike=not subject.is_term)

    experiment = near(base)
    if subject.is_term:
        if experiment.feels_entries():
            raise RefusalError(f"{subject.name} {_ENTRIES} {_TERM_REMEDY}")
    elif experiment.feels_entries() or (
        # A jump in an average, as in gamma @ gamma > n / 3, feels the noise only right on it.
        experiment.feels_variance() and near(base + NUDGE).feels_variance()
    ):
        raise RefusalError(f"{subject.name} {_GAMMA_ENTRIES}")


def _probe_blocks(subject: Subject, size: int) -> None:
    with suppress(UndefinedError):
        if size < SIZES[0] and changes_from_blocks(subject.field, size):
            raise UnsuitableCellsError(
                f"{subject.name} varies with the labels inside the start's blocks, so the limit "
                f"is not constant on them.",
                f"Pass resolution={SIZES[0]} or more.",
            )
