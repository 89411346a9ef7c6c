"""The arguments that studies share, checked before any long work."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import UnsuitableCellsError
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem
from graphon_mv.results.trajectories import Trajectory, as_trajectory, shared_times
from graphon_mv.stepping.clock import as_times


def study_times(times: Any) -> Array:
    """`as_times`, with one time past the start."""
    return checks.require_later_time(as_times(times))


def as_sizes(name: str, sizes: Any, *, fewest: int = 2, smallest: int = 1) -> list[int]:
    """At least ``fewest`` distinct whole numbers, sorted."""
    counts = sorted(checks.count(name, size, smallest) for size in _as_list(name, sizes))
    if len(counts) < fewest or len(set(counts)) < len(counts):
        raise ValueError(
            f"{name} must hold {fewest} or more numbers without repeats, such as [32, 64, 128], "
            f"got {counts}."
        )
    return counts


def as_steps(steps: Any) -> list[float]:
    """One or more distinct values of τ, sorted."""
    taus = sorted(checks.positive("steps", tau) for tau in _as_list("steps", steps))
    if not taus or len(set(taus)) < len(taus):
        raise ValueError(
            f"steps must be numbers without repeats, such as [0.04, 0.01], got {taus}."
        )
    return taus


def _as_list(name: str, numbers: Any) -> list[float]:
    """One number, or any flat collection of them."""
    given = list(numbers) if isinstance(numbers, Iterator | set) else numbers
    return checks.real_array(name, given, decimal=True).ravel().tolist()


def require_solvable_blocks(problem: Problem) -> None:
    """Refuse a start on whose own blocks no engine can work, for callers with no ``resolution``."""
    if problem.initial.widths is None:
        return
    try:
        cells = problem.cells()
        middle = np.full((cells.size, cells.size), np.mean(problem.box))
        field = MeanField(problem, cells)
        if not problem.drift.is_gradient:
            gamma = torch.from_numpy(cells.pack(middle))
            field.added_drift(0, gamma[:, None], gamma)
        problem.drift.potential.derivative(StepGraphon(middle, cells.widths))
    except UnsuitableCellsError as error:
        raise UnsuitableCellsError(
            error.fault, "Put the start on an equal grid, as in as_step_graphon(start, 64)."
        ) from None


def checked_options(
    options: Mapping[str, Any], allowed: tuple[str, ...], study: Callable[..., Any]
) -> dict[str, Any]:
    """Refuse a keyword that ``study`` does not pass on, and name the nearest that it knows."""
    known = [*inspect.signature(study).parameters][:-1] + list(allowed)
    for name in options:
        if name not in allowed:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise TypeError(f"{study.__name__} has no argument {name!r}. {hint}")
    return {name: value for name, value in sorted(options.items()) if value is not None}


def kernels_at(data: Any, times: Array, name: str, beside: int = 1) -> list[StepGraphon]:
    """The kernel of one trajectory at each of ``times``, none of which it may lack."""
    trajectory = as_trajectory(data, name)
    if len(trajectory.kernels) > 1:
        raise ValueError(f"{name} holds {len(trajectory.kernels)} replicas. Give one trajectory.")
    _, found, own = shared_times(Trajectory("times", None, True, times), trajectory)
    if len(found) < len(times):
        raise ValueError(f"{name} lacks the times {np.delete(times, found)}. Save it at all times.")
    return [trajectory.kernel(0, k, beside) for k in own]
