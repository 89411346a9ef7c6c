"""PNSGD and its two limits, from one start and on one Brownian path."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.problem import Problem
from graphon_mv.studies.coupling.continuous_time import ContinuousLimits

#: The limits take at least this many steps in all, and this many for each of PNSGD's shortest.
_FEWEST_STEPS, _REFINEMENT = 128, 2
#: Bytes for each entry of each replica, most of them in the Brownian object's cache.
_WORKING_BYTES_PER_ENTRY = 600


def require_room(n: int, replicas: int, times: Array, steps: int) -> None:
    """Refuse a coupling that memory cannot hold."""
    checks.require_memory(
        replicas * n**2 * (_WORKING_BYTES_PER_ENTRY + 8 * (len(times) + 1) * (2 * steps + 6)),
        f"A coupling at n={n} with {replicas} replicas and {len(times)} times",
        "Lower one of them.",
    )


def couple(
    problem: Problem,
    times: Array,
    n: int,
    steps: Sequence[float],
    replicas: int,
    rng: np.random.Generator,
) -> tuple[list[xr.Dataset], Array, Array]:
    """PNSGD's result for each of ``steps``, then the reflected SDE and the limit's particles.

    The paths have shape (replica, time, n, n). Longer steps should come first, since a Brownian
    object is quicker to refine its path than to add up the pieces.
    """
    import torchsde

    entropy, seed = rng.integers(2**63, size=2).tolist()
    horizon, size = float(times[-1]), (replicas, n, n)
    bm = torchsde.BrownianInterval(0.0, horizon, size, torch.float32, entropy=entropy)
    run = partial(pnsgd, problem, n=n, replicas=replicas, bm=bm, rng=seed)
    start = torch.from_numpy(run(0, step=steps[0])["weights"].to_numpy()[:, 0])
    limits = ContinuousLimits(problem, start, bm, horizon, rng)
    results = [run(times, step=step) for step in steps]
    dt = min(min(steps) / _REFINEMENT, horizon / _FEWEST_STEPS)
    reflected, particles = limits.paths(times, dt)
    return results, reflected, particles
