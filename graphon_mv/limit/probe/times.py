"""The few times at which a drift or σ is worth probing."""

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.limit.probe.experiments import BLOCKS, LEVELS, bases, blow_up, cancelling_signs
from graphon_mv.limit.probe.subjects import Function, in_box
from graphon_mv.limit.time_scan import SCAN, TimeScan
from graphon_mv.problem import Problem

#: Relative changes below this may be float32's rounding.
_SAME = 1e-6
#: A function of the entry makes tens of torch calls. If its times cannot be batched, as with
#: ``math.sin(t)``, one time in this many is read.
_THINNED = 10


def telling_times(
    problem: Problem, function: Function, horizon: float, device: torch.device | str
) -> list[float]:
    """0, and the times at which it first and most notices that Γ has been split and made noisy.

    A function of the entry also finds the other entries of x changed. For ``sigma(t, gamma)`` this
    settles whether it depends on the graphon, which the choice of cells has to know.
    """
    times = horizon * SCAN
    if isinstance(function, Coefficient):
        if not function.reads_time:
            return [0.0]
        base, noisy = (in_box(problem, unit, device) for unit in _smooth_and_noisy(4))
        equals, others = _among_equals_and_others(problem, device)
        plain, mixed = TimeScan(function, base, equals), TimeScan(function, noisy, others)
        return _noticed(times if plain.is_batched() else times[::_THINNED], plain, mixed)
    try:
        TimeScan(function, None)(times)
    except Exception:
        function.depends_on_graphon = True
    else:
        return [0.0]
    kernels = (in_box(problem, unit, device) for unit in _smooth_and_noisy(BLOCKS))
    return _noticed(times, *(TimeScan(function, kernel) for kernel in kernels))


def _smooth_and_noisy(size: int) -> tuple[Array, Array]:
    smooth = blow_up(base := bases(size)[0], 2 * size)
    return base, smooth + np.minimum(smooth, 1 - smooth) * cancelling_signs(2 * size) * 0.9


def _among_equals_and_others(
    problem: Problem, device: torch.device | str
) -> list[tuple[Tensor, Tensor]]:
    """Two stacks of x with their weights, whose means agree unless entries of x are mixed.

    In the second, neighbouring entries meet the levels in different orders, and one more besides.
    """

    def stack(order: Array) -> tuple[Tensor, Tensor]:
        x = in_box(problem, np.append(LEVELS, 0.9)[order], device)
        return x, x.new_tensor(np.append(1 + LEVELS, 0)[order])

    layers, rows, columns = np.indices((len(LEVELS) + 1, 8, 8))
    return [stack(layers[:-1, :4, :4]), stack((layers + rows + columns) % len(layers))]


def _noticed(times: Array, plain: TimeScan, changed: TimeScan) -> list[float]:
    try:
        times, before, after = plain.beside(changed, times)
    except Exception:  # It is undefined at some time or size, which the run may never meet.
        return np.linspace(0, times[-1], 11).tolist()
    with np.errstate(all="ignore"):
        change = np.nan_to_num((after - before) / (np.abs(after) + np.abs(before)))
    (noticed,) = np.nonzero(np.abs(change) > _SAME)
    if not len(noticed):
        return [0.0]
    change = change[noticed].round(6)  # Ties go to the earliest time.
    return np.union1d(0, times[noticed[[0, change.argmin(), change.argmax()]]]).tolist()
