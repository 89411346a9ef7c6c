"""A deterministic engine against particles, since nothing foretells which of them is sooner.

The deterministic engine runs, and reckons at each step how much work it has left. Whenever that
has grown enough, particles may try to finish within less. If they cannot, the run goes on.
"""

import math
from dataclasses import replace

from graphon_mv.errors import EngineLimitError, OverBudgetError, UnstableStateError
from graphon_mv.limit.calls.arguments import ROUGH_TOLERANCE
from graphon_mv.limit.calls.driver import Engine
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution

#: Below these seconds of work left a try seldom pays, on up to a thousand cells at the default
#: tolerance. All three are from replaying both engines' runs on 70 slow drawn block models.
_FIRST_OFFER = 0.7
#: Each offer is this many times the last. Particles keep their finished runs, but lose one cut off.
_GROWTH = 3
#: The share of the work left that particles get: they often need more runs than they foresee.
_SHARE = 1 / 3


def race(
    first: Engine | None, particles: Engine | None, field: MeanField, request: Request
) -> Solution:
    """The solution of the engine that finishes. One that refuses leaves it to the other."""
    rival = _Rival(particles, field, request)
    try:
        if first is not None:
            try:
                return _named(first, field, replace(request, rival=rival))
            except UnstableStateError:
                raise  # What rounding decides, sampling noise decides too.
            except EngineLimitError as error:
                rival.faults[first.name] = error.fault
        rival(math.inf)
    except _Overtaken as overtaken:
        return overtaken.solution
    faults = " ".join(f"{name}: {fault}" for name, fault in rival.faults.items())
    raise EngineLimitError(
        f"No engine reaches this tolerance. {faults}", "Loosen tolerance, or ask for earlier times."
    )


class _Overtaken(Exception):
    """Particles have finished, which ends the deterministic run."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution


class _Rival:
    """Particles, as `Request.rival`."""

    def __init__(self, engine: Engine | None, field: MeanField, request: Request) -> None:
        self._engine, self._field, self._request = engine, field, request
        #: Why each engine has refused the problem.
        self.faults: dict[str, str] = {}
        # Particles cost 1/tolerance in number, and about its root in steps.
        finer = max(ROUGH_TOLERANCE / request.tolerance, 1) ** 1.5
        self._least = _FIRST_OFFER * max(1, field.cells.count / 1000) * finer

    def __call__(self, work: float) -> None:
        if work < self._least or not self._engine or self._engine.name in self.faults:
            return
        request = replace(self._request, most_work=_SHARE * work)
        try:
            solution = _named(self._engine, self._field, request)
        except OverBudgetError:
            self._least = _GROWTH * work
        except EngineLimitError as error:
            self.faults[self._engine.name] = error.fault
        else:
            raise _Overtaken(solution)


def _named(engine: Engine, field: MeanField, request: Request) -> Solution:
    solution = engine.solve(field, request)
    solution.attrs["engine"] = engine.name
    return solution
