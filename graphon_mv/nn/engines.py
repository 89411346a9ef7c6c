"""The limit engines on a network's mean field."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, UndefinedError, UnstableStateError
from graphon_mv.limit.calls.driver import Engine
from graphon_mv.limit.calls.engines import particle_engine
from graphon_mv.limit.calls.race import race
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.solve import first_accuracy
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import LOCAL_TIMES, Solution
from graphon_mv.nn.mean_field import NetworkField, WallFelt
from graphon_mv.nn.network import Start
from graphon_mv.stepping.noise.laws import NOISE_LAWS

ENGINES = "auto", "deterministic", "particles"
#: A free parameter's radius starts at this many of its units, and grows by the same factor.
_ROOM, _MOST_ROOM = 16, 16**5
#: The engines cap the error of a step. Past this tolerance they must not: where the gradient jumps,
#: the steps are as many as the accuracy is fine.
_LOOSE = 2e-3


class _OutOfRoom(Exception):
    """A free parameter has come near the walls, which it must never feel."""


class Solver:
    """Runs of one network, at any widths. It learns which kernels feel their walls.

    Without ``noise`` every σ is 0. With a ``step``, the walls stand where clipping puts them.
    """

    def __init__(self, times: Array, noise: bool, step: float) -> None:
        self.times, self.noise = times, noise
        self._widening = NOISE_LAWS["gaussian"].overshoot * math.sqrt(step)
        self._bounded: set[str] = set()
        self._room = _ROOM

    def __call__(
        self,
        solve: Callable[[MeanField, Request], Solution],
        start: Start,
        tolerance: float,
        most_work: float = math.inf,
        offsets: Mapping[str, Tensor] | None = None,
        quiet: bool = False,
    ) -> Solution:
        """``solve`` on the mean field of ``start``, begun again if a free entry was not free."""
        for name, kernel in start.edges.items():
            sigma = kernel.sigma if self.noise and not quiet else 0.0
            (lo, hi), shift = kernel.box, self._widening * sigma
            kernel = kernel.replace(sigma=sigma, box=(lo - shift, hi + shift))
            start = replace(start, trained=start.trained | {name: kernel})
            if kernel.features:
                self._bounded.add(name)
        observed: Any = {"loss": "R"}
        # The engines' tolerance is a share of the width of [-1, 1].
        request = Request(self.times, tolerance / 2, 0, observed, True, most_work)
        while True:
            field = NetworkField(start, self.times[-1], self._bounded, self._room, offsets or {})
            try:
                solution = solve(field, request)
                for name in solution.fields.keys() & LOCAL_TIMES:  # Only particles keep them.
                    if solution.fields[name][:, field.free].any():
                        raise _OutOfRoom
                return solution
            except WallFelt as felt:
                self._bounded.add(felt.args[0])
            except _OutOfRoom:
                if self._room == _MOST_ROOM:
                    raise UndefinedError(
                        f"A parameter grows {_MOST_ROOM:.0e} times as large as it starts.",
                        "Bound the loss from below, scale the data, or ask for earlier times.",
                    ) from None
                self._room *= _ROOM
            except UnstableStateError as error:
                raise UnstableStateError(
                    "The limit follows an unstable path, such as a saddle, on which rounding or "
                    f"sampling errors grow past tolerance={tolerance:g}.",
                    "Start from other means, or ask for earlier times.",
                ) from error
            except (EngineLimitError, UndefinedError) as error:  # Their ways out are a Problem's.
                remedy = "Loosen tolerance, or ask for earlier times."
                if isinstance(error, UndefinedError):
                    remedy = "Keep the loss and its gradient finite along the way."
                raise type(error)(error.fault, remedy) from None


def tensors_of(solution: Solution) -> list[dict[str, Tensor]]:
    """The loss's arguments at each saved time."""
    field = cast(NetworkField, solution.mean_field)
    return [field.tensors(moments.T) for moments in torch.from_numpy(solution.fields["moments"])]


def deterministic(field: MeanField, request: Request) -> Solution:
    """By Fokker-Planck, or without noise by the flow, to the request's tolerance."""
    classes, run, accuracy = _prepared(field, request)
    coarse, fine, *_ = to_tolerance(classes, run, request.tolerance, accuracy)
    fine.attrs["coarse"] = coarse
    return fine


def deterministic_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes, run, accuracy = _prepared(field, request)
    return shaken(classes, 1, partial(run, accuracy, 0))


def by_engine(engine: str, seed: int, field: MeanField, request: Request) -> Solution:
    """By one of `ENGINES`. The first takes whichever of the others gets there sooner."""
    first = Engine(_name(field), deterministic, 0, ())
    particles = particle_engine(ParticleEngine(request.times, rng=seed))
    return race(
        None if engine == "particles" else first,
        None if engine == "deterministic" else particles,
        field,
        request,
    )


def rougher(run: Solution, field: MeanField, request: Request) -> Solution:
    """Particles again, with a quarter of those of ``run`` and of its steps."""
    particles, steps, seed = (run.attrs[name] for name in ("particles", "steps", "seed"))
    dt = 4 * request.times[-1] / max(steps, 1) or 1
    engine = ParticleEngine(
        request.times, particles=particles // 4, replicas=2, dt=dt, rng=seed + 1
    )
    return engine(field, request)


def _name(field: MeanField) -> str:
    return "gradient_flow" if field.problem.diffusion.is_zero else "solve_fokker_planck"


def _prepared(
    field: MeanField, request: Request
) -> tuple[CellClasses, Callable[[float, int], Solution], float]:
    classes = _Classes(cast(NetworkField, field), request.tolerance / 10)
    is_flow = field.problem.diffusion.is_zero
    accuracy = min(request.tolerance / 4, 1e-4) if is_flow else first_accuracy(request)
    if request.tolerance > _LOOSE:
        accuracy = request.tolerance
    return classes, partial(_run, classes, request, Budget(request)), accuracy


def _run(
    classes: CellClasses, request: Request, budget: Budget, accuracy: float, level: int
) -> Solution:
    field, times = classes.field, request.times
    solver: Flow | Galerkin
    if field.problem.diffusion.is_zero or not times[-1]:
        solver = _Flow(classes, accuracy, level, budget=budget)
    else:
        solver = _Galerkin(
            classes, accuracy, level, times, tolerance=request.tolerance, budget=budget
        )
    moments = torch.empty(len(times), len(field.features), classes.count, dtype=torch.float64)
    for k, t in enumerate(solver.visit(times, "Limit")):
        if isinstance(solver, Galerkin) and t:
            moments[k] = solver.moments
        else:
            moments[k] = classes.moments(solver.values, solver.weights)
    values = field.values(request.observed, lambda f: moments[:, field.features.index(f)])
    return _Means(
        field,
        request,
        {"gamma": moments[:, 0].numpy(), "moments": moments.mT.numpy()},
        {name: value.numpy() for name, value in values.items()},
        (np.empty(0), np.empty(0)),
        attrs={"engine": _name(field), "steps": solver.steps, "work": budget.spent},
    )


class _Means(Solution):
    """A run that keeps only the moments."""

    @cached_property
    def quantities(self) -> dict[str, Array]:
        return {"gamma": self.fields["gamma"]} | self.values


class _Classes(CellClasses):
    field: NetworkField

    def __init__(self, field: NetworkField, accuracy: float) -> None:
        super().__init__(field, accuracy, merge=False)
        # Fitted to one core: autograd's overhead, and a pass of the data through every entry.
        rows = field.network.rows or 100
        self.cost = 4e-4 + 4e-10 * rows * self.count

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """A free cell has no use for its density, which borrows a kernel's σ."""
        sigmas = self.field.sigmas.clone()
        sigmas[self.field.free] = sigmas[0]
        return sigmas

    def require_room(self, moments: Tensor) -> None:
        """For the states that a run accepts. One that it only tries may be anywhere."""
        if (moments[0, self.field.free].abs() > 0.9).any():
            raise _OutOfRoom


class _Flow(Flow):
    classes: _Classes

    def accept(self, step: float) -> bool:
        is_kept = super().accept(step)
        self.classes.require_room(self.forces.moments)
        return is_kept


class _WithFreeCells(Equation):
    """A free cell's z is its integral ∫E b dt, and its density is held uniform."""

    classes: _Classes

    def at(
        self, t: float, state: Tensor, diffusion: Tensor | None, frozen: Tensor | None = None
    ) -> Point:
        free = self.classes.field.free
        state[free, 1:-2] = 0
        moments = (state @ self.transport.moments).T
        moments[0, free] = state[free, -2]
        point = super().at(t, state, diffusion, moments)
        point.rate[free, :-2] = 0
        return point


class _Galerkin(Galerkin):
    classes: _Classes
    equation_type = _WithFreeCells

    def accept(self, step: float) -> bool:
        is_kept = super().accept(step)
        self.classes.require_room(self.moments)
        return is_kept

    def cost(self, implicit: bool) -> float:
        # No implicit steps: a loss too stiff for explicit ones is too stiff for SGD itself.
        return math.inf if implicit else super().cost(implicit)
