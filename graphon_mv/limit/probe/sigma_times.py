"""The few times at which σ is worth probing."""

import numpy as np
import torch

from graphon_mv.limit.probe.experiments import BLOCKS, bases, blow_up, cancelling_signs
from graphon_mv.limit.sigma_scan import squares_of
from graphon_mv.problem import Problem

#: Shares of the horizon, as close together as those at which the engines look for pulses.
SCAN = np.union1d(np.linspace(0, 1, 4201), np.geomspace(1e-7, 1e-2, 100))
#: Relative changes below this may be float32's rounding.
_SAME = 1e-6


def telling_times(problem: Problem, horizon: float, device: torch.device | str) -> list[float]:
    """0, and the times at which σ first and most notices that Γ has been split and made noisy.

    It also settles whether σ depends on the graphon, which the choice of cells has to know.
    """
    times, sigma, base = horizon * SCAN, problem.diffusion.sampled, bases()[0]
    try:  # The object supports nothing, so this fails if σ reads gamma at any time.
        squares_of(problem.diffusion.given, object())(times)
    except Exception:
        problem.diffusion.depends_on_graphon = True
    else:
        return [0.0]
    smooth = blow_up(base, 2 * BLOCKS)
    noisy = smooth + np.minimum(smooth, 1 - smooth) * cancelling_signs(2 * BLOCKS) * 0.9
    kernels = (
        torch.from_numpy(problem.box[0] + problem.width * unit).to(device) for unit in (base, noisy)
    )
    try:
        before, after = (squares_of(sigma, kernel)(times) for kernel in kernels)
    except Exception:  # It is undefined at some time or size, which the run may never meet.
        return times[::420].tolist()
    with np.errstate(all="ignore"):
        change = np.nan_to_num((after - before) / (np.abs(after) + np.abs(before)))
    (noticed,) = np.nonzero(np.abs(change) > _SAME)
    if not len(noticed):
        return [0.0]
    change = change[noticed].round(6)  # Ties go to the earliest time.
    return np.union1d(0, times[noticed[[0, change.argmin(), change.argmax()]]]).tolist()
