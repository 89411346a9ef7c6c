"""The one loop that refines a computation until its error is within a tolerance."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

Run = TypeVar("Run")


class Refined(NamedTuple, Generic[Run]):
    """The last two runs, and the errors that were estimated on the way, one for each later run."""

    coarse: Run
    fine: Run
    errors: list[float]
    converged: bool


def refine(
    first: Run,
    finer: Callable[[Refined[Run]], Run | None],
    error: Callable[[Run, Run], float],
    tolerance: float,
) -> Refined[Run]:
    """Make ever finer runs until ``error(coarse, fine)`` of the last two is within ``tolerance``.

    ``finer`` sees the state so far, in which ``fine`` is the latest run. It gives the next run, or
    None if there is to be none.
    """
    state = Refined(first, first, [], False)
    while not state.converged and (run := finer(state)) is not None:
        errors = [*state.errors, error(state.fine, run)]
        state = Refined(state.fine, run, errors, errors[-1] <= tolerance)
    return state


def richardson_factor(gaps: Sequence[float], best_ratio: float) -> float:
    """The last run's error over its gap from the run before, given the gaps so far.

    If the gaps go on shrinking by a ratio r, that is 1/(r - 1). One gap shows no ratio, so it is
    taken whole. No ratio is trusted beyond ``best_ratio``, which the method's order predicts.
    """
    if len(gaps) < 2 or not gaps[-1]:
        return 1.0
    # Gaps that hardly shrink are noise more often than a slow series, so the factor stops at 2.
    return 1 / (min(max(gaps[-2] / gaps[-1], 1.5), best_ratio) - 1)
