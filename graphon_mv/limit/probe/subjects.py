"""The users' functions in a problem, each as a map from a matrix to the kernels that it gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.dynamics import Diffusion
from graphon_mv.errors import CALL_FAILURES, CallError, RefusalError, UndefinedError
from graphon_mv.limit.probe.experiments import AtEntries, Field, field_at_levels
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.objective import AtMean, Complement, Objective
from graphon_mv.problem import Problem

#: A function of (t, x, gamma), or the `Diffusion` of a ``sigma(t, gamma)``.
Function: TypeAlias = Coefficient | Diffusion


@dataclass(frozen=True)
class Subject:
    """A user's function. ``field`` gives the kernels that the engines take from it: DₖF, b or σ.

    It raises `UndefinedError` at a graphon where they are not finite.
    """

    name: str
    field: Field
    #: The term of an objective, or the time if it is b or σ.
    source: Objective | float
    #: The part of the problem that holds it, which the copies of a problem share.
    owner: object
    #: Whether it is handed the graphon as a plain matrix.
    takes_matrix: bool
    #: For a function of (t, x, gamma), its values at a stack of x and a graphon.
    at_entries: AtEntries | None = None

    @property
    def is_term(self) -> bool:
        """Whether it is a term of an objective, and not b or σ at one time."""
        return isinstance(self.source, Objective)


def terms(
    problem: Problem, observed: Iterable[Objective], device: torch.device | str
) -> list[Subject]:
    """Each `functional`, and each instance of a user's subclass, in the objectives."""
    wholes = *problem.observed.values(), *observed
    return [
        Subject(
            str(part),
            _field(problem, partial(_partials, part, problem.width), device),
            part,
            problem.drift,
            _is_functional(part),
        )
        for part in dict.fromkeys(part for whole in wholes for part in _users_parts(whole))
    ]


def functions(problem: Problem) -> list[Function]:
    """The user's drift and σ, where they are functions."""
    diffusion = problem.diffusion
    is_additive = diffusion.depends_on_time and not diffusion.depends_on_entry
    return [*problem.coefficients, *[diffusion] * is_additive]


def function_at(
    problem: Problem, function: Function, t: float, device: torch.device | str
) -> Subject:
    """b(t, ·, ·), σ(t, ·, ·) or σ(t, ·)."""
    name = function.name if isinstance(function, Coefficient) else "sigma"

    def call(*matrices: Tensor) -> list[Tensor]:
        try:
            values = function.unchecked(t, *matrices)
        except Exception as error:
            if t > 0:  # If the run meets this fault, it will report it.
                raise UndefinedError(str(error)) from error
            raise RefusalError(
                f"{name} must work for a gamma of any size, but for shape "
                f"{tuple(matrices[-1].shape)} it gave: {error.__cause__ or error}. Build its "
                "result from len(gamma)."
            ) from error
        return list(values) if values.ndim == 3 else [values]

    field, title = _field(problem, call, device), f"{name} at t = {t:g}" if t else name
    if isinstance(function, Coefficient):
        at_levels = partial(field_at_levels, field)
        return Subject(title, at_levels, t, function, not function.is_local, field)
    return Subject(title, field, t, function, function.depends_on_graphon)


def in_box(problem: Problem, unit: Array, device: torch.device | str) -> Tensor:
    """From units of the box to the values that a user's function gets."""
    return torch.from_numpy(problem.box[0] + problem.width * unit).to(device)


def _field(
    problem: Problem, function: Callable[..., list[Tensor]], device: torch.device | str
) -> Callable[..., Array]:
    @torch.no_grad()
    def field(*units: Array) -> Array:
        matrices = [in_box(problem, unit, device) for unit in units]
        kernels = torch.stack([kernel.expand_as(matrices[-1]) for kernel in function(*matrices)])
        if not kernels.isfinite().all():
            raise UndefinedError("It is not finite.")
        return kernels.cpu().numpy()

    return field


def _is_functional(term: Objective) -> bool:
    return isinstance(term.parts[0] if isinstance(term, Complement) else term, Functional)


def _users_parts(objective: Objective) -> Iterator[Objective]:
    is_ours = type(objective).__module__.startswith("graphon_mv.")
    if isinstance(objective, Functional) or not is_ours:
        yield objective
    elif isinstance(objective, Complement):  # Its parts are handed 1 - W.
        yield from (part.complement() for part in _users_parts(objective.parts[0]))
    elif not isinstance(objective, AtMean):
        for part in objective.parts:
            yield from _users_parts(part)


def _partials(term: Objective, width: float, matrix: Tensor) -> list[Tensor]:
    """Each DₖF, and then F + width·D₁F: F alone may be near 0, which is no scale for a change."""
    moments = {feature: feature(matrix) for feature in term.features}
    try:
        partials = list(term.partials_at(moments, None).values())
        return [*partials, term.value_at(moments, None) + width * partials[0]]
    except CallError as error:
        raise RefusalError(
            f"{error} The limit engines try it at several sizes, unless you add .at_mean()."
        ) from error
    except CALL_FAILURES as error:
        if _is_functional(term):
            raise
        raise UndefinedError(str(error)) from error  # A subclass may be written for its own cells.
