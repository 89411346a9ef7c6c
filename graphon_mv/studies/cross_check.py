"""The limit's engine against stock torchsde, on a small grid."""

import math

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.errors import UnstableStateError
from graphon_mv.limit.engines import simulate_limit
from graphon_mv.problem import Problem
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.default_step import Pace, small_limit, small_resolution

STANDARD_ERRORS = 4.5
_REPLICAS = 16
_FEWEST_STEPS, _MOST_STEPS = 100, 4000
#: Particle steps in the finer run, and the range of particles in a cell of each replica.
_WORK, _PARTICLES = 3e7, (128, 1024)


def cross_check(problem: Problem, times: Array, pace: Pace, seed: int) -> xr.Dataset:
    """Γ by Euler's method in torchsde at two steps, judged against the limit's own engine.

    A horizon that would take too many steps is shortened, with its times in proportion.
    """
    dt = min(
        times[-1] / _FEWEST_STEPS,
        0.2 / max(pace.stiffness, 1e-300),
        0.004 * problem.width / max(pace.speed, 1e-300),
        (0.05 * problem.width / max(pace.sigma, 1e-100)) ** 2,
    )
    times = times * min(1, _MOST_STEPS * dt / times[-1])
    reference = small_limit(problem, times, seed)
    rows = _REPLICAS * reference.sizes["cell"]
    particles = int(np.clip(_WORK * dt / times[-1] / rows, *_PARTICLES))
    attrs = provenance(
        "cross_check",
        problem,
        seed=seed,
        limit_engine=reference.attrs["engine"],
        resolution=reference.sizes["x"],
        particles=particles,
        replicas=_REPLICAS,
        dt=dt,
    )
    try:
        fine, coarse = (
            simulate_limit(
                problem,
                times,
                resolution=small_resolution(problem),
                particles=particles,
                replicas=_REPLICAS,
                dt=step,
                scheme="torchsde",
                rng=rng,
            )
            for step, rng in zip((dt, 2 * dt), np.random.default_rng(seed).spawn(2), strict=True)
        )
    except UnstableStateError:
        return reference[["gamma"]].drop_attrs(deep=False).assign_attrs(attrs, verdict="unresolved")
    result = judge(reference, fine, coarse, pace.speed * dt)
    return result.assign_attrs(attrs)


def judge(reference: xr.Dataset, fine: xr.Dataset, coarse: xr.Dataset, move: float) -> xr.Dataset:
    """``fine`` agrees if gap ≤ 4.5·stderr + allowance, each an RMS over cells at the worst time.

    The allowance is the reference's own error plus Euler's bias. At order 1, that bias is the part
    of the difference from ``coarse``, with twice the step, that is not noise; it is doubled to be
    safe. To it is added ``move``, one step's drift, by which a particle chatters at a wall.
    """
    noise = fine["gamma_stderr"] ** 2 + coarse["gamma_stderr"] ** 2
    bias = 2 * _worst_rms((fine["gamma"] - coarse["gamma"]) ** 2 - noise) + move
    gap = _worst_rms((fine["gamma"] - reference["gamma"]) ** 2)
    stderr = _worst_rms(fine["gamma_stderr"] ** 2)
    allowance = bias + reference.attrs["estimated_error"] + 1e-6 * np.ptp(fine.attrs["box"])
    agrees = gap <= STANDARD_ERRORS * stderr + allowance
    return xr.Dataset(
        {
            "gamma": reference["gamma"],
            "torchsde_gamma": fine["gamma"],
            "torchsde_stderr": fine["gamma_stderr"],
            "gap": gap,
            "stderr": stderr,
            "allowance": allowance,
        },
        attrs={"verdict": "agrees" if agrees else "disagrees"},
    )


def _worst_rms(squares: xr.DataArray) -> float:
    return math.sqrt(max(squares.to_numpy().mean(axis=(1, 2)).max(), 0))
