"""The state at rest that a start leads to, whether it is stable, and how long it takes."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from graphon_mv.errors import EngineLimitError, warn_of_accuracy
from graphon_mv.limit.deterministic.atoms import atom_fields
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.deterministic.record import Record
from graphon_mv.limit.equilibrium.barriers import barrier_tops, log_relaxation_time, mass_to_cross
from graphon_mv.limit.equilibrium.descent import minimum_below
from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily
from graphon_mv.limit.equilibrium.hessian import is_stable
from graphon_mv.limit.equilibrium.path import End, follow
from graphon_mv.limit.fokker_planck.boundary_layers import peclet_limit
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import Problem

#: Two states differ if they are this far apart, as a share of the box or as a probability.
_APART = 1e-3
#: The error in a step of the first path. The path only chooses the state, so it may be rough.
_ROUGH = 2e-4


class _State(NamedTuple):
    """What a run knows besides its `Solution`."""

    end: End
    family: GibbsFamily
    law: Gibbs


def solve(field: MeanField, request: Request) -> Solution:
    """The state at rest on the cells of ``field``, as a solution with one time."""
    search = _Search(field, request)
    limit = search.quick_limit
    solution = search.to_tolerance(limit)
    if rival := search.rival(solution, limit):
        with suppress(EngineLimitError):
            solution = search.to_tolerance(peclet_limit(search.classes))
            rival = search.rival(solution, peclet_limit(search.classes))
    if rival:
        solution.errors = solution.gaps(rival)
        warn_of_accuracy(
            "initial is so near the border of two basins that the noise decides between them, and "
            "sigma is too small for stationary to follow it. The other state is "
            f"{solution.errors['gamma'].max():.2g} away, as estimated_error shows. Start from a "
            "late result of solve_limit."
        )
    _describe(solution, search.states[solution])
    return solution


def solve_once(field: MeanField, request: Request) -> Solution:
    """One rough path and the state below its end, with no check and no description."""
    search = _Search(field, request)
    return shaken(search.classes, 1, partial(search.run, search.quick_limit, 5 * _ROUGH, 0))


def constant_diffusion(problem: Problem, user: str) -> float:
    """σ²/2, refused unless the drift has a potential and σ is a positive number."""
    problem.require_gradient(user)
    sigma = problem.diffusion.constant
    if sigma is None:
        raise ValueError(f"{user} needs a constant sigma, got a function. Give sigma as a number.")
    if problem.diffusion.is_zero:
        raise ValueError(f"{user} needs sigma > 0, got 0. Use solve_limit and its objective.")
    return sigma**2 / 2


class _Search:
    """Runs that follow the path, and then descend to the state at rest from where it ended."""

    def __init__(self, field: MeanField, request: Request) -> None:
        self._diffusion = constant_diffusion(field.problem, "stationary")
        self.classes, self._request = CellClasses(field, request.tolerance / 10), request
        self.states: dict[Solution, _State] = {}
        #: Above this Péclet number Fokker-Planck takes seconds, and the gradient flow is close.
        self.quick_limit = min(peclet_limit(self.classes) / 5, 800)
        self._clear_end: End | None = None

    def run(self, limit: float, accuracy: float, level: int) -> Solution:
        """``limit`` is `follow`'s Péclet number. A path that met no choice is followed once."""
        end = self._clear_end
        if end is None or end.moments.shape[1] != self.classes.count:
            end = follow(self.classes, self._diffusion, accuracy, level, limit)
        self._clear_end = end if end.is_clear else None
        return self._settle(end, level)

    def to_tolerance(self, limit: float) -> Solution:
        """The state that ever finer runs agree on."""
        run = partial(self.run, limit)
        return to_tolerance(self.classes, run, self._request.tolerance, _ROUGH).fine

    def rival(self, solution: Solution, limit: float) -> Solution | None:
        """Another state to which the noise may lead, if the path ignored the noise.

        Noise moves Γ by about a layer at a wall, which is 1/(2·Péclet) of the box. So the path is
        followed again with Γ misread by twenty layers, one way and then the other.
        """
        misreading = 10 / self.states[solution].end.peclet

        def run(size: float) -> Solution:
            self.classes.shake(size)
            end = follow(self.classes, self._diffusion, _ROUGH, 0, limit)
            self.classes.shake(0)
            return self._settle(end, 0)

        for size in (misreading, -misreading) if misreading else ():
            other = shaken(self.classes, 0, partial(run, size))
            if solution.worst(solution.gaps(other)) > _APART:
                return other
        return None

    def _settle(self, end: End, level: int) -> Solution:
        family, law = minimum_below(self.classes, self._diffusion, end.moments, level)
        record = Record(self.classes, self._request)
        mean_of, fields = atom_fields(self.classes, 0, family.nodes, law.masses)
        walls = torch.tensor(self.classes.problem.box, dtype=torch.float64)
        pushes = self._diffusion * family.log_density(law, walls).exp()
        fields["wall_lo"], fields["wall_hi"] = pushes.T
        record.add(mean_of, fields | {"log_density": law.log_density})
        solution = record.solution((family.nodes, law.masses))
        self.states[solution] = _State(end, family, law)
        return solution


def _describe(solution: Solution, state: _State) -> None:
    """Add ``stable``, ``relaxation_time`` and ``gamma_metastable``, and warn of a barrier."""
    (end, family, law), classes = state, state.family.classes
    stalled = family.law(classes.partials(end.moments).T)
    tops = barrier_tops(family, stalled) if end.law else []
    is_trapped = end.law and mass_to_cross(tops, end.law, (family.nodes, law.masses)) > _APART
    log_time = max(
        log_relaxation_time(family, p) for p in ([law, stalled] if is_trapped else [law])
    )

    gamma = solution.fields["gamma"][0]
    stays = classes.on_cells(end.moments[0]).numpy() if is_trapped else gamma.copy()
    solution.fields["gamma_metastable"] = stays[None]
    solution.variables["stable"] = (), is_stable(classes, law, family.diffusion)
    with np.errstate(over="ignore"):
        solution.variables["relaxation_time"] = (), np.exp(log_time)
    if is_trapped:
        cell = np.abs(stays - gamma).argmax()
        x, y = (labels[cell] for labels in classes.cells.labels)
        warn_of_accuracy(
            f"This state at rest lies beyond a barrier. At (x, y) = ({x:.3g}, {y:.3g}) the limit "
            f"stays near {stays[cell]:.3g}, and reaches {gamma[cell]:.3g} only after a time of "
            f"about 1e{log_time / math.log(10):.0f}. See gamma_metastable and relaxation_time, "
            "and use solve_limit for earlier times."
        )
