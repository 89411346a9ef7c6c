"""The finite system under study: PNSGD with its options, or a user's own algorithm."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.graphons.laws import Dirac
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.problem import Problem
from graphon_mv.stepping.clock import as_times, iterations_at
from graphon_mv.studies.fingerprints import fingerprint, problem_settings, same_marks
from graphon_mv.studies.trajectories import Trajectory, as_trajectory, shared_times

#: What a study passes on to `pnsgd`.
OPTIONS = "batch", "gradient", "noise", "scheme", "labels", "dtype", "device"

_PROBE_STEPS = 8


def study_times(times: Any) -> Array:
    """`as_times`, with one time past the start."""
    saved = as_times(times)
    if not saved[-1]:
        raise ValueError("times holds only 0, where nothing has moved. Add a later time.")
    return saved


def as_sizes(name: str, sizes: Any, *, fewest: int = 2, smallest: int = 1) -> list[int]:
    """At least ``fewest`` distinct whole numbers, sorted."""
    counts = sorted(checks.count(name, size, smallest) for size in as_list(name, sizes))
    if len(counts) < fewest or len(set(counts)) < len(counts):
        raise ValueError(
            f"{name} must hold {fewest} or more numbers without repeats, such as [32, 64, 128], "
            f"got {counts}."
        )
    return counts


def as_list(name: str, numbers: Any) -> list[float]:
    """One number, or any flat collection of them."""
    given = list(numbers) if isinstance(numbers, Iterator | set) else numbers
    return checks.real_array(name, given, decimal=True).ravel().tolist()


def steps_for(step: Any, sizes: list[int], times: Array) -> dict[int, float]:
    """τ at each size. By default 1/n, or T/n for a last time T below 1."""
    if step is None:
        steps = {n: min(1.0, float(times[-1])) / n for n in sizes}
    elif callable(step):
        steps = {n: checks.positive(f"step({n})", step(n)) for n in sizes}
    else:
        steps = dict.fromkeys(sizes, checks.positive("step", step))
    iterations_at(times, min(steps.values()))
    return steps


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


@dataclass(frozen=True)
class Pnsgd:
    """`pnsgd` on one problem, with a step for each size."""

    problem: Problem
    times: Array
    steps: dict[int, float]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        for n in list(self.steps)[:2]:  # No step is taken, but every option is checked.
            pnsgd(self.problem, 0, n=n, step=self.steps[n], rng=0, **self.options)

    @property
    def deterministic(self) -> bool:
        """Whether all replicas are known to be equal."""
        sampled = self.options.keys() & {"batch", "gradient"}
        fixed = isinstance(self.problem.initial, Dirac) and self.problem.sigma == 0
        return fixed and not sampled and str(self.options.get("labels")) != "random"

    def run(self, n: int, rng: np.random.Generator, **more: Any) -> xr.Dataset:
        """The result at size ``n``."""
        return pnsgd(
            self.problem, self.times, n=n, step=self.steps[n], rng=rng, **self.options, **more
        )

    def kernels(self, n: int, rng: np.random.Generator) -> list[StepGraphon]:
        """W⁽ⁿ⁾ at each time."""
        return kernels_at(self.run(n, rng), self.times, "pnsgd")

    def settings(self) -> dict[str, Any]:
        """What a checkpoint must find unchanged. A ``gradient`` is known by a few steps."""
        n, tau = next(iter(self.steps.items()))
        options: dict[str, Any] = {name: str(value) for name, value in self.options.items()}
        if "gradient" in options:
            run = pnsgd(self.problem, _PROBE_STEPS * tau, n=n, step=tau, rng=0, **self.options)
            options["gradient"] = run["weights"].to_numpy()
        steps = {"times": self.times, "step": tuple(self.steps.values())}
        return problem_settings(self.problem, n) | steps | options


@dataclass(frozen=True)
class UserAlgorithm:
    """``simulate(n, times, rng)``, with its results checked."""

    problem: Problem
    times: Array
    sizes: list[int]
    simulate: Callable[..., Any]
    deterministic = False

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.simulate).bind("n", "times", "rng")
        except TypeError as error:
            raise TypeError(f"simulate must be a function of (n, times, rng): {error}.") from error

    def kernels(self, n: int, rng: np.random.Generator) -> list[StepGraphon]:
        """The user's matrix at each time."""
        given, name = self.simulate(n, self.times.copy(), rng), f"simulate(n={n})"
        paired = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) == 1
        timed = isinstance(given, xr.Dataset | xr.DataArray) and "time" in given.coords
        if not (paired or timed):
            if not isinstance(given, list | tuple) and getattr(given, "ndim", 0) < 2:
                raise TypeError(
                    f"{name} gave {given!r:.60}. Return an array of shape (time, n, n), a list of "
                    "matrices or graphs, or a result."
                )
            given = self.times, given
        kernels = kernels_at(given, self.times, name, n)
        if kernels[0].size != n:
            raise ValueError(f"{name} gave matrices of {kernels[0].size} rows. They must have n.")
        return kernels

    def settings(self) -> dict[str, Any]:
        """What a checkpoint must find unchanged. ``simulate`` is known by its smallest runs."""
        first, second = self.sizes[:2]
        cheap = [first, first, second] if 4 * second <= self.sizes[-1] else [first, first]
        runs = tuple(tuple(self.kernels(n, np.random.default_rng(0))) for n in cheap)
        if not same_marks(fingerprint(runs[0]), fingerprint(runs[1])):
            raise ValueError(
                "simulate gave two results for one rng, so a checkpoint could not know it again. "
                "Draw all of its randomness from rng."
            )
        return problem_settings(self.problem, first) | {"times": self.times, "simulate": runs}
