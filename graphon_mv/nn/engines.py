"""The limit engines on a network's mean field."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, UndefinedError, UnstableStateError
from graphon_mv.limit.calls.driver import Engine
from graphon_mv.limit.calls.engines import particle_engine
from graphon_mv.limit.calls.race import race
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import LOCAL_TIMES, Solution
from graphon_mv.nn import deterministic
from graphon_mv.nn.mean_field import NetworkField, OutOfRoom, WallFelt
from graphon_mv.nn.network import Start
from graphon_mv.stepping.noise.laws import NOISE_LAWS

ENGINES = "auto", "deterministic", "particles"
#: A free parameter's radius starts at this many of its units, and grows by the same factor.
_ROOM, _MOST_ROOM = 16, 16**5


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
        request = Request(
            self.times, tolerance / 2, observed=observed, keeps_moments=True, most_work=most_work
        )
        while True:
            field = NetworkField(start, self.times[-1], self._bounded, self._room, offsets or {})
            try:
                solution = solve(field, request)
                for name in solution.fields.keys() & LOCAL_TIMES:  # Only particles keep them.
                    if solution.fields[name][:, field.free].any():
                        raise OutOfRoom
                return solution
            except WallFelt as felt:
                self._bounded.add(felt.args[0])
            except OutOfRoom:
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


def by_engine(engine: str, seed: int, field: MeanField, request: Request) -> Solution:
    """By one of `ENGINES`. The first takes whichever of the others gets there sooner."""
    first = Engine(deterministic.engine_name(field), deterministic.solve, 0, ())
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
