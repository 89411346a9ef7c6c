"""The finite system under study: PNSGD with its options, or a user's own algorithm."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import xarray as xr

from graphon_mv.checks import ROUNDING, Array, brief
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.graphons.convert import coarsen
from graphon_mv.graphons.laws import Dirac
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.objectives.functional import Functional
from graphon_mv.problem import Problem
from graphon_mv.stepping.clock import Clock
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.studies.common.arguments import kernels_at


@dataclass(frozen=True)
class Pnsgd:
    """`pnsgd` on one problem, with a step or a schedule for each size."""

    problem: Problem
    times: Array
    steps: Mapping[int, float | Clock]
    options: dict[str, Any]
    #: Whether τ tends to 0 as n grows.
    step_vanishes: bool = True

    def __post_init__(self) -> None:
        Clock(min(self.taus.values()), self.times[-1])  # This refuses too many steps.
        for n in list(self.steps)[:2]:  # No step is taken, but every option is checked.
            pnsgd(self.problem, 0, n=n, step=self.steps[n], rng=0, **self.options)

    @cached_property
    def taus(self) -> dict[int, float]:
        """τ at each size, and for a schedule its mean over time."""
        return {n: float(step) for n, step in self.steps.items()}

    @property
    def width(self) -> float:
        """That of the box."""
        return self.problem.width

    @property
    def deterministic(self) -> bool:
        """Whether all replicas are known to be equal."""
        sampled = self.options.keys() & {"batch", "gradient"}
        fixed = isinstance(self.problem.initial, Dirac) and self.problem.diffusion.is_zero
        return fixed and not sampled and str(self.options.get("labels")) != "random"

    @property
    def calls_python(self) -> bool:
        """Whether each step of each replica calls a function of the user's."""
        parts = self.problem.drift.potential.walk()
        own = "gradient" in self.options or any(isinstance(part, Functional) for part in parts)
        diffusion = self.problem.diffusion
        return own or (diffusion.depends_on_graphon and not diffusion.depends_on_entry)

    @property
    def lasting_widening(self) -> float:
        """The `widening` at the largest size if the step does not tend to 0, and otherwise 0."""
        return 0.0 if self.step_vanishes else self.widening(self.taus[max(self.taus)])

    @property
    def passing_widening(self) -> float:
        """The `widening` at the largest size if the step tends to 0. NaN if that is not known."""
        step = self.steps[max(self.steps)]
        widening = self.widening(float(step)) if self.step_vanishes else math.nan
        return math.nan if widening and callable(step) else widening

    @property
    def relative_steps(self) -> Array:
        """τ at each size, over τ at the largest."""
        steps = np.array([*self.taus.values()])
        return steps / steps[-1]

    @property
    def on_grid(self) -> bool:
        """Whether vertex i has the label (i + ½)/n."""
        return str(self.options.get("labels", "grid")) == "grid"

    def passing_lags(self, n: int) -> Array:
        """The age of the last iterate at each time; 0 unless the step vanishes, or it stays."""
        clock = Clock(self.steps[n], self.times[-1])
        lags = self.times - clock.times(clock.iterations(self.times))
        return lags * (lags > ROUNDING * self.times) * self.step_vanishes

    def widening(self, tau: float) -> float:
        """c·σ·√τ, by which clipping seems to move each wall outward. NaN if σ is a function."""
        if self.options.get("scheme", "projection") != "projection":
            return 0.0
        law = NOISE_LAWS[self.options.get("noise", "gaussian")]
        sigma = self.problem.diffusion.constant
        return math.nan if sigma is None else law.overshoot * sigma * math.sqrt(tau)

    def judged(self, matrices: Array) -> Array:
        """The entries that count towards a floor: all of them."""
        return matrices

    def run(self, n: int, rng: np.random.Generator, **more: Any) -> xr.Dataset:
        """The result at size ``n``."""
        return pnsgd(
            self.problem, self.times, n=n, step=self.steps[n], rng=rng, **self.options, **more
        )

    def kernels(self, n: int, rng: np.random.Generator) -> list[StepGraphon]:
        """W⁽ⁿ⁾ at each time."""
        return [StepGraphon(w) for w in self.run(n, rng)["weights"].to_numpy()]

    def matrices(self, n: int, runs: int, rng: np.random.Generator) -> Array:
        """Independent runs, of shape (run, time, n, n)."""
        return self.run(n, rng, replicas=runs)["weights"].to_numpy().astype(np.float64, copy=False)


@dataclass(frozen=True)
class UserAlgorithm:
    """``simulate(n, times, rng)``, with its results checked."""

    problem: Problem | None
    times: Array
    sizes: list[int]
    simulate: Callable[..., Any]
    #: The scale of errors: that of the box, or with no problem the range of the values.
    width: float
    deterministic, on_grid, calls_python, step_vanishes = False, True, True, True
    lasting_widening, passing_widening = 0.0, math.nan

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.simulate).bind("n", "times", "rng")
        except TypeError as error:
            raise TypeError(f"simulate must be a function of (n, times, rng): {error}.") from error

    @property
    def relative_steps(self) -> Array:
        """As if τ fell like 1/n, since the steps are not known."""
        return self.sizes[-1] / np.array(self.sizes)

    def passing_lags(self, n: int) -> Array:
        """Zeros, since the steps are not known."""
        return np.zeros(len(self.times))

    def kernels(self, n: int, rng: np.random.Generator) -> list[StepGraphon]:
        """The user's matrix at each time."""
        given, name = self.simulate(n, self.times.copy(), rng), f"simulate(n={n})"
        paired = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) == 1
        timed = isinstance(given, xr.Dataset | xr.DataArray) and "time" in given.coords
        if not (paired or timed):
            if not isinstance(given, list | tuple) and getattr(given, "ndim", 0) < 2:
                raise TypeError(
                    f"{name} gave {brief(given)}. Return an array of shape (time, n, n), a list of "
                    "matrices or graphs, or a result."
                )
            given = self.times, given
        kernels = kernels_at(given, self.times, name, n)
        if kernels[0].size != n:
            raise ValueError(f"{name} gave matrices of {kernels[0].size} rows. They must have n.")
        return kernels

    def matrices(self, n: int, runs: int, rng: np.random.Generator) -> Array:
        """Independent runs, of shape (run, time, n, n)."""
        return np.array([as_matrices(self.kernels(n, own)) for own in rng.spawn(runs)])

    def judged(self, matrices: Array) -> Array:
        """Without the diagonal, whose 0s in a simple graph would be the largest bias by far."""
        return matrices * (1 - np.eye(matrices.shape[-1]))

    def spanning(self, claimed: list[StepGraphon]) -> Self:
        """The same, with the ``width`` that a small run and the claimed limit span together."""
        kernels = [*claimed, *self.kernels(self.sizes[0], np.random.default_rng(0))]
        span = np.ptp([(kernel.values.min(), kernel.values.max()) for kernel in kernels])
        return replace(self, width=float(span) or 1.0)

    def require_repeatable(self) -> None:
        """Refuse at the start an algorithm whose checkpoint could never be resumed."""
        runs = [self.kernels(self.sizes[0], np.random.default_rng(0)) for _ in range(2)]
        if not all(np.allclose(a.values, b.values, 1e-9, 0) for a, b in zip(*runs, strict=True)):
            raise ValueError(
                "simulate gave two results for one rng, so a checkpoint could not be resumed. "
                "Draw all of its randomness from rng."
            )


Algorithm: TypeAlias = Pnsgd | UserAlgorithm


def as_matrices(kernels: list[StepGraphon]) -> Array:
    """The kernels of one run on equal cells, of shape (time, n, n)."""
    return np.array([(k if k.has_equal_blocks else coarsen(k, k.size)).values for k in kernels])
