"""The error of a deterministic engine, from ever finer runs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.limit.deterministic.cell_classes import CellClasses, ClassesSplit
from graphon_mv.limit.deterministic.stepper import WAY_OUT
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.limit.solution import Errors, Solution

#: These two are shares of the box's width, of about a hundred roundings.
_FINEST_ACCURACY = 2e-14
_ROUNDING = 2e-14
#: The least error that is claimed, over a step's accuracy.
_LUCK = 0.05
#: What two runs share of the rounding of their sums.
_SUMS = 1e-13

_MOST_RUNS = 6


def shaken(classes: CellClasses, sign: int, run: Callable[[], Solution]) -> Solution:
    """``run()`` with Γ misread at the level of rounding, begun again whenever a class splits."""
    problem = classes.problem
    size = _ROUNDING * max(1, max(map(abs, problem.box)) / problem.width / 50)
    while True:
        classes.shake(sign * size)
        with suppress(ClassesSplit), torch.no_grad():
            return run()


def to_tolerance(
    classes: CellClasses,
    run: Callable[[float, int], Solution],
    tolerance: float,
    accuracy: float,
    luck: float = _LUCK,
) -> Refined[Solution]:
    """Repeat ``run(accuracy, level)``, ever finer, until two runs agree within ``tolerance``.

    Consecutive runs are shaken in opposite ways at the level of rounding, so that they also
    disagree where an unstable state lets rounding decide. The finer run gets its ``errors``.
    Two runs can agree by luck, so those are at least ``luck`` times what a step was allowed.
    """
    width = classes.problem.width

    def at(level: int, sign: int) -> Solution:
        return shaken(classes, sign, partial(run, max(accuracy, _FINEST_ACCURACY), level))

    def gap(coarse: Solution, fine: Solution) -> float:
        return fine.worst(_gaps(coarse, fine))

    def finer(state: Refined[Solution]) -> Solution:
        nonlocal accuracy
        gaps, level = [math.inf, math.inf, *state.errors], len(state.errors)
        if level:
            moved = state.fine.worst({"gamma": state.fine.gaps(state.coarse)["gamma"]})
            stuck = level == _MOST_RUNS - 1 or gaps[-1] > gaps[-3] / 3
            differ = f"{gaps[-1] * width:.2g}, past tolerance={tolerance * width:.2g}"
            suspect = stuck or moved > 100 * tolerance
            if suspect and gap(state.fine, at(level, -((-1) ** level))) > gaps[-1] / 2:
                raise UnstableStateError(
                    f"initial leads to an unstable state, which amplifies rounding errors to "
                    f"{differ}.",
                    "Perturb initial to choose a branch, or stop at an earlier time.",
                )
            if stuck:
                raise EngineLimitError(
                    f"Ever finer runs still differ by {differ}: the problem is too rough.",
                    WAY_OUT,
                )
        # Each run errs about ten times less than the one before, so their gap bounds its error.
        accuracy /= min(max(8, 2 * gaps[-1] / tolerance), 100) if level else 12
        return at(level + 1, (-1) ** (level + 1))

    runs = refine(at(0, 1), finer, gap, tolerance)
    fine = runs.fine
    least = _SUMS + luck * accuracy * (fine.request.times > 0)
    fine.errors = {
        k: np.maximum(gap, least * fine.scales[k]) for k, gap in _gaps(runs.coarse, fine).items()
    }
    return runs


def _gaps(coarse: Solution, fine: Solution) -> Errors:
    """Those before clipping, after which two variances that erred below 0 would agree."""
    old, new = (replace(run, fields=run.fields | run.unclipped) for run in (coarse, fine))
    return new.gaps(old)


def with_density_error(runs: Refined[Solution]) -> Solution:
    """The finer run. With diagnostics it gets the gap in E log p, or in the walls' push.

    That push counts as a share of the forces.
    """
    coarse, fine, *_ = runs
    if not fine.request.diagnostics:
        return fine
    later = np.isfinite(fine.fields["log_density"]).all(axis=1)
    norm, mine = fine.mean_field.cells.norm, {k: v[later] for k, v in fine.fields.items()}
    log_density, *walls = (
        norm(mine[name] - coarse.fields[name][later])
        for name in ("log_density", "wall_lo", "wall_hi")
    )
    if fine.mean_field.problem.diffusion.depends_on_entry:  # There is no free energy to need it.
        log_density = 0 * log_density
    forces = sum(np.abs(mine[name]) for name in ("drift", "wall_lo", "wall_hi"))
    spread = np.sqrt(mine["variance"]) / fine.request.times[later, None]
    gaps = np.zeros(len(fine.request.times))
    gaps[later] = np.maximum(log_density, np.maximum(*walls) / (norm(forces + spread) + 1e-300))
    fine.variables["density_error"] = "time", gaps
    return fine
