"""The limit Γ by particles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array, Seed
from graphon_mv.errors import OverBudgetError
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.folded_sde import FoldedSystem
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.interpolation import Interpolation
from graphon_mv.limit.particles.kinks import find_kinks
from graphon_mv.limit.particles.run import Runner
from graphon_mv.limit.particles.system import ParticleSystem, Setup
from graphon_mv.limit.particles.tolerance import Search, default_replicas
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule
from graphon_mv.limit.solution import Errors, Solution
from graphon_mv.stepping.clock import steps_between
from graphon_mv.stepping.walls import WALL_RULES


class ParticleEngine:
    """The options of `simulate_limit`, checked, as a solver on any cells."""

    def __init__(
        self,
        times: Array,
        *,
        particles: int | None = None,
        replicas: int | None = None,
        dt: float | None = None,
        scheme: str = "bridge",
        sampling: str | None = None,
        paths: Any = None,
        rng: Seed = None,
    ) -> None:
        self.scheme = checks.choice("scheme", scheme, [*WALL_RULES, "torchsde"])
        self.sampling = _sampling_name(sampling, scheme == "torchsde", paths)
        self.particles = None if particles is None else checks.count("particles", particles)
        self.dt = None if dt is None else checks.positive("dt", dt)
        if self.dt is not None:
            steps_between(0, times[-1], self.dt)
        self.is_fixed = particles is not None and dt is not None
        self.replicas = None if replicas is None else checks.count("replicas", replicas)
        if self.replicas == 1 and not self.is_fixed:
            raise ValueError(
                "replicas=1 shows no error to steer by. Raise it, or pass particles and dt."
            )
        self.seed = checks.seed_from(rng)
        self._tags = np.empty((0, 2)) if paths is None else _tag_labels(paths, self._rngs[1])
        #: Where the budget has ended a search, which a race may then take up again.
        self._paused: dict[MeanField, Search] = {}

    @cached_property
    def _rngs(self) -> Sequence[np.random.Generator]:
        """For the runs and for the tags. They are made late, since `solve_limit` may need none."""
        return np.random.default_rng(self.seed).spawn(2)

    def __call__(self, field: MeanField, request: Request) -> Solution:
        """The limit on the cells of ``field``."""
        search = self._paused.pop(field, None)
        search = search or Search(self._runner(field, request), self.particles, self.dt)
        try:
            estimate = search(request.most_work)
        except OverBudgetError:
            self._paused[field] = search
            raise
        run, solution, tags = estimate.run, estimate.run.solution, self._tags
        solution.errors = estimate.total
        solution.attrs = {
            "seed": self.seed,
            "particles": run.particles,
            "replicas": search.replicas,
            "dt": self.dt,
            "steps": run.steps,
            "scheme": self.scheme,
            "sampling": self.sampling,
            "paths": len(tags) or None,
            "device": str(field.device),
            "sampling_error": _in_gamma(estimate.sampling),
            "step_error": _in_gamma(estimate.stepping),
        }
        if len(tags):
            solution.variables |= {"tag_x": ("tag", tags[:, 0]), "tag_y": ("tag", tags[:, 1])}
        return solution

    def _runner(self, field: MeanField, request: Request) -> Runner:
        folded, tags = self.scheme == "torchsde", self._tags
        replicas = self.replicas or default_replicas(field.cells)
        dt = self.dt or request.times[-1] / 1000
        rule = WALL_RULES["mirror" if folded else self.scheme]
        schedule, lattice = Schedule.of(field, request), self.sampling == "lattice"
        dtype = torch.float64 if folded else _particle_dtype(field, dt)
        setup = Setup(field, schedule, rule, lattice, replicas, dtype, tags)
        if field.entrywise or field.problem.coefficients:
            table = SlopeTable(field)
            kinks = find_kinks(Frozen.at_start(field), table.slopes)
            fit = Interpolation(field, table.slopes, request.tolerance)
            # The law at a kink is drawn with the exponential that a bridge would use.
            rule = replace(rule, uses_spread=True) if kinks else rule
            setup = replace(setup, rule=rule, table=table, kinks=kinks, interpolation=fit)
        return Runner(FoldedSystem if folded else ParticleSystem, setup, request, self._rngs[0])


def _in_gamma(errors: Errors | None) -> float | None:
    """The error in Γ at the worst time."""
    return None if errors is None else float(errors["gamma"].max())


def _sampling_name(sampling: str | None, folded: bool, paths: Any) -> str:
    if sampling is not None:
        checks.choice("sampling", sampling, ("lattice", "independent"))
    if folded and (sampling == "lattice" or paths is not None):
        option = "paths" if paths is not None else "sampling='lattice'"
        raise ValueError(f"scheme='torchsde' does not offer {option}. Use scheme='bridge'.")
    return sampling or ("independent" if folded else "lattice")


def _tag_labels(paths: Any, rng: np.random.Generator) -> Array:
    labels = checks.real_array("paths", paths, decimal=True)
    if not labels.ndim:
        count = checks.count("paths", paths, minimum=0)
        checks.require_memory(200 * count, f"paths={count:,}", "Follow fewer.")
        return rng.random((count, 2))
    if labels.ndim > 2 or labels.shape[-1] != 2 or not ((labels >= 0) & (labels <= 1)).all():
        raise ValueError(
            "paths must be a number or pairs of labels in [0, 1], as in [(0.1, 0.7)], "
            f"got {checks.brief(paths)}."
        )
    return labels.reshape(-1, 2)


def _particle_dtype(field: MeanField, dt: float) -> torch.dtype:
    """float32 is twice as fast, and safe while each step's noise is far above its rounding.

    Features see X itself, and not its place in the box, so they need a box of ordinary size too.
    """
    problem = field.problem
    width, (lo, hi), sigma = problem.width, problem.box, problem.diffusion.constant or 0.0
    if problem.diffusion.depends_on_time and (field.entrywise or problem.coefficients):
        # Only float32 can be read from tables, so here it is worth a look at σ's start.
        gamma = Frozen.at_start(field).gamma
        sigma = float(field.sigma_at(0, gamma.new_tensor([0.7 * lo + 0.3 * hi]), gamma).max())
    noisy = sigma * math.sqrt(dt) > 1e-5 * width  # A hundred roundings.
    ordinary = 0.1 <= width <= 10 and max(-lo, hi) <= 4 * width
    return torch.float32 if noisy and (ordinary or not field.entrywise) else torch.float64
