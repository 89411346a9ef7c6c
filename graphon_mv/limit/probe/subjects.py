"""The users' functions in a problem, each as a map from a matrix to the kernels that it gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import CALL_FAILURES, CallError, RefusalError, UndefinedError
from graphon_mv.limit.probe.experiments import Field
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.objective import AtMean, Objective
from graphon_mv.problem import Problem


@dataclass(frozen=True)
class Subject:
    """A user's function. ``field`` gives the kernels that the engines take from it: DₖF or σ.

    It raises `UndefinedError` at a graphon where they are not finite.
    """

    name: str
    field: Field
    #: The term of an objective, or the time if it is σ.
    source: Objective | float

    @property
    def is_sigma(self) -> bool:
        """Whether it is σ at one time."""
        return not isinstance(self.source, Objective)


def terms(
    problem: Problem, observed: Iterable[Objective], device: torch.device | str
) -> list[Subject]:
    """Each `functional`, and each instance of a user's subclass, in the objectives."""
    parts = (
        part for whole in (*problem.observed.values(), *observed) for part in _users_parts(whole)
    )
    return [
        Subject(str(part), _field(problem, partial(_partials, part, problem.width), device), part)
        for part in dict.fromkeys(parts)
    ]


def sigma_at(problem: Problem, t: float, device: torch.device | str) -> Subject:
    """σ(t, ·)."""

    def sigma(gamma: Tensor) -> list[Tensor]:
        try:
            return [problem.diffusion.unchecked(t, gamma)]
        except Exception as error:
            if t > 0:  # If the run meets this fault, it will report it.
                raise UndefinedError(str(error)) from error
            raise RefusalError(
                f"sigma must work for a gamma of any size, but for shape {tuple(gamma.shape)} it "
                f"gave: {error.__cause__ or error}. Build its result from len(gamma)."
            ) from error

    return Subject(f"sigma at t = {t:g}" if t else "sigma", _field(problem, sigma, device), t)


def _field(
    problem: Problem, function: Callable[[Tensor], list[Tensor]], device: torch.device | str
) -> Field:
    @torch.no_grad()
    def field(unit: Array) -> Array:
        matrix = torch.from_numpy(problem.box[0] + problem.width * unit).to(device)
        kernels = torch.stack([kernel.expand_as(matrix) for kernel in function(matrix)])
        if not kernels.isfinite().all():
            raise UndefinedError("It is not finite.")
        return kernels.cpu().numpy()

    return field


def _users_parts(objective: Objective) -> Iterator[Objective]:
    is_ours = type(objective).__module__.startswith("graphon_mv.")
    if isinstance(objective, Functional) or not is_ours:
        yield objective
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
        if isinstance(term, Functional):
            raise
        raise UndefinedError(str(error)) from error  # A subclass may be written for its own cells.
