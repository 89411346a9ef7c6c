"""Refuse users' functions for which the engines' limit would not be the limit of PNSGD.

The engines hand a function the mean Γ, where PNSGD hands it the noisy entries. The two agree for
averages, such as densities and degrees, but not for a term like ``(W**2).mean()``.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import CallError, UnsuitableCellsError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.limit.probe.experiments import SIZES, Experiment, Field, bases, changes_from_blocks
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.objective import AtMean, Objective
from graphon_mv.problem import Problem

#: When σ is probed. Which times will be asked for is not known yet.
_TIMES = 0, 0.003, 0.03, 0.15, 0.4, 0.75, 1.5, 3, 7, 20, 100, 1e4

_ENTRIES = "depends on single entries, as (W**2).mean() does, so its limit would not be PNSGD's."
_FUNCTIONAL_REMEDY = (
    "Move that term to entrywise() or to features=, or use .at_mean() to take it at Γ anyway."
)
_SIGMA_REMEDY = "Let it depend only on averages of gamma, such as densities and degrees."
_SPLITTING = (
    "changes when every cell is split, as W.sum() does, so it has no limit. Divide each sum over "
    "vertices by n, as in W.mean() and W @ W / n, and treat the diagonal like any other entry."
)

_passed: WeakSet[Problem] = WeakSet()


class _Undefined(ValueError):
    """A function is not finite at a graphon that the run may never come near."""


@dataclass(frozen=True)
class _Subject:
    """A user's function. ``field`` gives the kernels that the engines take from it: DₖF or σ."""

    name: str
    field: Field
    #: The time, if it is σ.
    time: float | None = None


def refuse_hidden_entrywise_terms(
    problem: Problem, cells: Cells | None = None, device: torch.device | str = "cpu"
) -> None:
    """Probe each `functional` of the objective on its own, and σ if it is a function.

    A function is refused if it depends on single entries, on the number of cells, or on chance.
    If ``cells`` are the few blocks of the start, it must not depend on the labels either.
    """
    subjects = list(_subjects(problem, device))
    if subjects and problem not in _passed:
        for subject in subjects:
            _probe(subject)
        _passed.add(problem)
    own = problem.initial.widths
    if cells is not None and own is not None and cells.size == len(own) < SIZES[0]:
        for subject in subjects:
            _probe_blocks(subject, len(equal_refinement(cells.widths, subject.name)))


def _probe(subject: _Subject) -> None:
    tried = 0
    for base in bases():
        with suppress(_Undefined):
            experiment = Experiment(subject.field, base)
            if experiment.is_random():
                raise ValueError(
                    f"{subject.name} gives another result each time, but the limit needs its mean. "
                    "Use all the data in it, and pass the minibatch to pnsgd as gradient=."
                )
            if experiment.feels_splitting():
                raise ValueError(f"{subject.name} {_SPLITTING}")
            is_sigma = subject.time is not None
            if experiment.feels_entries() or (is_sigma and experiment.feels_variance()):
                remedy = _SIGMA_REMEDY if is_sigma else _FUNCTIONAL_REMEDY
                raise ValueError(f"{subject.name} {_ENTRIES} {remedy}")
            tried += 1
    if not tried and not subject.time:  # A schedule for σ need not outlast the run.
        raise ValueError(
            f"{subject.name} is not finite on graphons that span the box, so it cannot be checked "
            "for entrywise terms. Narrow the box to where it is defined."
        )


def _probe_blocks(subject: _Subject, size: int) -> None:
    with suppress(_Undefined):
        if size < SIZES[0] and changes_from_blocks(subject.field, size):
            raise UnsuitableCellsError(
                f"{subject.name} varies with the labels inside the start's blocks, so the limit "
                f"is not constant on them.",
                f"Pass resolution={SIZES[0]} or more.",
            )


def _subjects(problem: Problem, device: torch.device | str) -> Iterator[_Subject]:
    def field(function: Callable[[Tensor], list[Tensor]], unit: Array) -> Array:
        with torch.no_grad():
            matrix = torch.from_numpy(problem.box[0] + problem.width * unit).to(device)
            kernels = torch.stack([kernel.expand_as(matrix) for kernel in function(matrix)])
        if not kernels.isfinite().all():
            raise _Undefined
        return kernels.cpu().numpy()

    for part in dict.fromkeys(_functionals(problem.objective)):
        yield _Subject(str(part), partial(field, partial(_partials, part, problem.width)))
    if problem.diffusion.depends_on_time:
        for t in _TIMES:
            name = f"sigma at t = {t:g}" if t else "sigma"
            yield _Subject(name, partial(field, partial(_sigma, problem.diffusion.given, t)), t)


def _functionals(objective: Objective) -> Iterator[Functional]:
    if isinstance(objective, Functional):
        yield objective
    elif not isinstance(objective, AtMean):
        for part in objective.parts:
            yield from _functionals(part)


def _partials(functional: Functional, width: float, matrix: Tensor) -> list[Tensor]:
    """Each DₖF, and F. A partial is added to F as a yardstick, since F itself may be near 0."""
    moments = {feature: feature(matrix) for feature in functional.features}
    try:
        partials = list(functional.partials_at(moments, None).values())
        return [*partials, functional.value_at(moments, None) + width * partials[0]]
    except CallError as error:
        raise ValueError(
            f"{error} The limit engines try it at several sizes, unless you add .at_mean()."
        ) from error


def _sigma(sigma: Callable[..., Any], t: float, gamma: Tensor) -> list[Tensor]:
    try:
        level = sigma(torch.tensor(t, dtype=torch.float64), gamma.clone())
        return [torch.as_tensor(level, dtype=gamma.dtype, device=gamma.device).expand_as(gamma)]
    except Exception as error:
        if t > 0:
            raise _Undefined from error
        raise ValueError(
            f"sigma must work for a gamma of any size, but for shape {tuple(gamma.shape)} it "
            f"gave: {error}. Build its result from len(gamma)."
        ) from error
