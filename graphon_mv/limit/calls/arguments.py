"""The arguments that every limit engine takes, checked."""

from typing import Any

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.request import Request
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.datasets import LIMIT_NAMES, density_bins
from graphon_mv.results.observers import checked_observers
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import as_times

#: Shares of the box's width. The first is the default for the labels, and for particles.
ROUGH_TOLERANCE, FINE_TOLERANCE, _FINEST_TOLERANCE = 1e-3, 1e-6, 1e-11


class Call:
    """One call for the limit. Without a ``tolerance``, the engine aims for ``default``."""

    def __init__(
        self,
        problem: Problem,
        times: Any,
        default: float,
        *,
        resolution: int | None,
        tolerance: float | None,
        density: bool | int = False,
        labels: Any = None,
        observe: Any = None,
        device: torch.device | str = "cpu",
        diagnostics: bool = False,
    ) -> None:
        self.problem, saved = require_problem(problem), as_times(times)
        self.resolution = None if resolution is None else checks.count("resolution", resolution)
        #: Whether the tolerance was given, so that a result outside it is of no use.
        self.insists = tolerance is not None
        share = _relative_tolerance(problem, tolerance) if self.insists else default
        #: The share of the box that the error from the labels may take.
        self.label_goal = share if self.insists else ROUGH_TOLERANCE
        observed = problem.observed | _observed(observe)
        bins = density_bins(density)
        self.request = Request(saved, share, bins, observed, diagnostics=diagnostics or bins > 0)
        self.labels, self.device = _labels(labels), devices.as_device(device)


def _relative_tolerance(problem: Problem, tolerance: Any) -> float:
    finest = _FINEST_TOLERANCE * max(1, max(map(abs, problem.box)) / problem.width / 100)
    return checks.tolerance(tolerance, finest * problem.width) / problem.width


def _observed(observe: Any) -> dict[str, Objective]:
    observed = checked_observers(observe, LIMIT_NAMES)
    for name, objective in observed.items():
        if not isinstance(objective, Objective):
            raise TypeError(
                f"observe[{name!r}] must be an Objective such as triangle(), got "
                f"{checks.brief(objective)}. Wrap a torch function of the matrix in functional()."
            )
        if f"{name}_error" in observed:
            raise ValueError(
                f"observe has {name!r}, whose error takes the name '{name}_error'. Rename one."
            )
    return observed


def _labels(labels: Any) -> Array:
    if labels is None:
        return np.empty(0)
    places = np.atleast_1d(checks.real_array("labels", labels, decimal=True))
    if places.ndim != 1 or not places.size or not ((places >= 0) & (places <= 1)).all():
        raise ValueError(
            f"labels must be a flat list of numbers in [0, 1], got {checks.brief(labels)}. "
            "For Γ(0.3, 0.7), pass [0.3, 0.7]: gamma_at holds every pair."
        )
    if len(np.unique(places)) < len(places):
        raise ValueError(f"labels repeats a value: {checks.brief(labels)}. Give each once.")
    return places
