"""The limit against our own particle engine, and against stock torchsde, on small grids."""

import numpy as np
import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.limit.calls.engines import simulate_limit
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.problem import Problem
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.default_step import Scales
from graphon_mv.studies.common.reference import small_resolution, worst_rms

STANDARD_ERRORS = 4.5
# These sizes are chosen so that a check of the ripple takes a few seconds.
#: The most cells a side for each check.
_PARTICLE_CELLS, _TORCHSDE_CELLS = 32, 4
_REPLICAS, _FEWEST_STEPS, _MOST_STEPS = 16, 100, 4000
#: Particles times steps in torchsde's finer run, and the range of a replica's particles in a cell.
_WORK, _PARTICLES = 3e7, (128, 1024)
#: The reference's tolerance as a share of the box: under a third of the particles' default.
_TOLERANCE = 3e-4


def particle_check(problem: Problem, times: Array, seed: int) -> xr.Dataset:
    """`simulate_limit` with its default tolerance, judged against `solve_limit` on the same cells.

    It agrees if the RMS ``gap`` at the worst time is within the ``allowance``: its tolerance, or
    three times the two results' estimated errors if that is more.
    """
    resolution = small_resolution(problem, _PARTICLE_CELLS)
    reference = _reference(problem, times, resolution, seed)
    attrs = {"limit_engine": reference.attrs["engine"]}
    try:
        particles = simulate_limit(problem, times, resolution=resolution, rng=task_rng(seed, 2))
    except EngineLimitError as refusal:
        attrs |= provenance("particle_check", problem, seed=seed)
        result = reference[["gamma"]].rename(gamma="reference_gamma").drop_attrs(deep=False)
        return result.assign_attrs(attrs, verdict="unresolved", reason=refusal.fault)
    gap = worst_rms((particles["gamma"] - reference["gamma"].to_numpy()) ** 2)
    errors = particles.attrs["estimated_error"] + reference.attrs["estimated_error"]
    allowance = max(3 * errors, particles.attrs["tolerance"])
    result = particles.assign(reference_gamma=reference["gamma"], gap=gap, allowance=allowance)
    return result.assign_attrs(attrs, verdict="agrees" if gap <= allowance else "disagrees")


def torchsde_check(problem: Problem, times: Array, scales: Scales, seed: int) -> xr.Dataset:
    """Γ by Euler's method in torchsde at two steps, judged against `solve_limit`.

    A horizon that would take too many steps is shortened, with its times in proportion.
    """
    # A step is a tenth of the stability limit, and drifts 0.4% and diffuses 5% of the box at most.
    dt = min(
        times[-1] / _FEWEST_STEPS,
        0.2 / max(scales.stiffness, 1e-300),
        0.004 * problem.width / max(scales.speed, 1e-300),
        (0.05 * problem.width / max(scales.sigma, 1e-100)) ** 2,
    )
    times = times * min(1, _MOST_STEPS * dt / times[-1])
    resolution = small_resolution(problem, _TORCHSDE_CELLS)
    reference = _reference(problem, times, resolution, seed)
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
                resolution=resolution,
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
    result = _judged(reference, fine, coarse, scales.speed * dt)
    return result.assign_attrs(attrs)


def _judged(reference: xr.Dataset, fine: xr.Dataset, coarse: xr.Dataset, move: float) -> xr.Dataset:
    """``fine`` agrees if gap ≤ 4.5·stderr + allowance, each an RMS over cells at the worst time.

    The allowance is the reference's own error plus Euler's bias. At order 1, that bias is the part
    of the difference from ``coarse``, with twice the step, that is not noise; it is doubled to be
    safe. To it is added ``move``, one step's drift, by which a particle chatters at a wall.
    """
    noise = fine["gamma_stderr"] ** 2 + coarse["gamma_stderr"] ** 2
    bias = 2 * worst_rms((fine["gamma"] - coarse["gamma"]) ** 2 - noise) + move
    gap = worst_rms((fine["gamma"] - reference["gamma"]) ** 2)
    stderr = worst_rms(fine["gamma_stderr"] ** 2)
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


def _reference(problem: Problem, times: Array, resolution: int | None, seed: int) -> xr.Dataset:
    tolerance = _TOLERANCE * problem.width
    return solve_block_model(problem, times, resolution=resolution, tolerance=tolerance, rng=seed)
