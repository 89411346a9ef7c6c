"""Engines against one another, since nothing foretells which of them is sooner.

A deterministic engine runs, and reckons at each step how much work it has left. Whenever that has
grown enough, its rivals may try to finish within less. If they cannot, the run goes on.
"""

import math
from dataclasses import dataclass, replace

from graphon_mv.errors import EngineLimitError, OverBudgetError, UnstableStateError
from graphon_mv.limit.calls.driver import Engine
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution

#: Below these seconds of work left a try seldom pays, on up to a thousand cells. All three
#: are from replaying the engines' runs on 70 slow drawn block models.
_FIRST_OFFER = 0.7
#: Each offer is this many times the last. Particles keep their finished runs, but lose one cut off.
_GROWTH = 3
#: The share of the work left that a rival gets: it often needs more runs than it foresees.
_SHARE = 1 / 3


def race(
    first: Engine | None,
    particles: Engine | None,
    field: MeanField,
    request: Request,
    second: Engine | None = None,
) -> Solution:
    """The solution of the engine that finishes. One that refuses leaves it to the others.

    A ``second`` deterministic engine is a rival of the first, and takes its place if it refuses.
    """
    faults: dict[str, str] = {}
    least = _FIRST_OFFER * max(1, field.cells.count / 1000)
    sampler = _Rival(particles, field, request, faults, least)
    deputy = _Rival(second, field, replace(request, rival=sampler), faults, least)

    def offer(work: float) -> None:
        sampler(work)
        deputy(work)

    try:
        if first is not None:
            try:
                return _named(first, field, replace(request, rival=offer))
            except UnstableStateError:
                raise  # What rounding decides, sampling noise decides too.
            except EngineLimitError as error:
                faults[first.name] = error.fault
        if second is not None:
            sampler(_FIRST_OFFER)  # On an easy problem they are done before a loop has compiled.
            deputy(math.inf)
        sampler(math.inf)
    except _Overtaken as overtaken:
        return overtaken.solution
    listed = " ".join(f"{name}: {fault}" for name, fault in faults.items())
    raise EngineLimitError(
        f"No engine reaches this tolerance. {listed}", "Loosen tolerance, or ask for earlier times."
    )


class _Overtaken(Exception):
    """A rival has finished, which ends the deterministic run."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution


@dataclass
class _Rival:
    """An engine as `Request.rival`. Once ``least`` work is left, it gets a share of that."""

    engine: Engine | None
    field: MeanField
    request: Request
    #: Why each engine has refused the problem.
    faults: dict[str, str]
    least: float

    def __call__(self, work: float) -> None:
        if work < self.least or not self.engine or self.engine.name in self.faults:
            return
        request = replace(self.request, most_work=_SHARE * work)
        try:
            solution = _named(self.engine, self.field, request)
        except OverBudgetError:
            self.least = _GROWTH * work
        except EngineLimitError as error:
            self.faults[self.engine.name] = error.fault
        else:
            raise _Overtaken(solution)


def _named(engine: Engine, field: MeanField, request: Request) -> Solution:
    solution = engine.solve(field, request)
    solution.attrs["engine"] = engine.name
    return solution
