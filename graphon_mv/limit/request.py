"""What a call asks of a limit engine, whatever the cells are."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphon_mv.checks import Array
from graphon_mv.objectives.objective import Objective


@dataclass(frozen=True)
class Request:
    """The times to save at, what to record there, and how accurately."""

    times: Array
    #: A share of the box's width, for `Solution.worst`.
    tolerance: float
    #: Equal bins of the box for the density; 0 for none.
    bins: int = 0
    #: The objectives whose values are recorded. The problem's own is ``"objective"``.
    observed: Mapping[str, Objective] = field(default_factory=dict)
    #: Whether a deterministic engine adds ``"moments"``: every Mₖ that the drift reads.
    keeps_moments: bool = False
    #: Roughly the seconds of one core past which an engine raises `OverBudgetError`. They are
    #: counted in operations, so the outcome does not depend on the machine.
    most_work: float = math.inf
    #: Whether a deterministic engine adds what `free_energy` and `velocity` need.
    diagnostics: bool = False
    #: A deterministic engine tells it how much work seems left. It may end the run by raising.
    rival: Callable[[float], None] | None = field(default=None, compare=False, repr=False)
    #: What `Schedule.of` has found out about σ. A request made by ``replace`` shares it.
    schedules: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
