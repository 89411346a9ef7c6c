"""What a call asks of a limit engine, whatever the cells are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
