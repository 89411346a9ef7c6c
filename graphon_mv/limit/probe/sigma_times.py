"""The few times at which a drift or σ is worth probing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.limit.probe.experiments import BLOCKS, LEVELS, bases, blow_up, cancelling_signs
from graphon_mv.limit.probe.subjects import Function, in_box
from graphon_mv.limit.sigma_scan import squares_of
from graphon_mv.problem import Problem

#: Shares of the horizon, as close together as those at which the engines look for pulses.
SCAN = np.union1d(np.linspace(0, 1, 4201), np.geomspace(1e-7, 1e-2, 100))
#: Relative changes below this may be float32's rounding.
_SAME = 1e-6
#: A function of the entry takes some 0.1 ms a call. If its times cannot be batched, as with
#: ``math.sin(t)``, the whole scan would take a second, and one time in this many is read.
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
        plain, mixed = _among_equals_and_others(problem, function, device)
        times = times if _is_batched(plain, base) else times[::_THINNED]
        return _noticed(times, (plain, base), (mixed, noisy))
    try:  # The object supports nothing, so this fails if σ reads gamma at any time.
        squares_of(function.given, object())(times)
    except Exception:
        function.depends_on_graphon = True
    else:
        return [0.0]
    kernels = (in_box(problem, unit, device) for unit in _smooth_and_noisy(BLOCKS))
    return _noticed(times, *((function.sampled, kernel) for kernel in kernels))


def _smooth_and_noisy(size: int) -> tuple[Array, Array]:
    smooth = blow_up(base := bases(size)[0], 2 * size)
    return base, smooth + np.minimum(smooth, 1 - smooth) * cancelling_signs(2 * size) * 0.9


def _among_equals_and_others(
    problem: Problem, function: Coefficient, device: torch.device | str
) -> list[Callable[[Any, Tensor], Tensor]]:
    """Two functions of (t, gamma), each a mean over x, which agree unless entries of x are mixed.

    In the second, neighbouring entries meet the levels in different orders, and one more besides.
    """

    def mean_over(order: Array) -> Callable[[Any, Tensor], Tensor]:
        x = in_box(problem, np.append(LEVELS, 0.9)[order], device)
        weights = x.new_tensor(np.append(1 + LEVELS, 0)[order])
        return lambda t, gamma: (function.unchecked(t, x, gamma) * weights).sum(dim=0)

    layers, rows, columns = np.indices((len(LEVELS) + 1, 8, 8))
    return [mean_over(layers[:-1, :4, :4]), mean_over((layers + rows + columns) % len(layers))]


def _is_batched(function: Callable[[Any, Tensor], Tensor], gamma: Tensor) -> bool:
    try:
        torch.vmap(lambda t: function(t, gamma))(torch.zeros(2, dtype=torch.float64))
    except Exception:
        return False
    return True


def _noticed(times: Array, *trials: tuple[Callable[[Any, Any], Any], Tensor]) -> list[float]:
    try:
        before, after = (squares_of(*trial)(times) for trial in trials)
    except Exception:  # It is undefined at some time or size, which the run may never meet.
        return np.linspace(0, times[-1], 11).tolist()
    with np.errstate(all="ignore"):
        change = np.nan_to_num((after - before) / (np.abs(after) + np.abs(before)))
    (noticed,) = np.nonzero(np.abs(change) > _SAME)
    if not len(noticed):
        return [0.0]
    change = change[noticed].round(6)  # Ties go to the earliest time.
    return np.union1d(0, times[noticed[[0, change.argmin(), change.argmax()]]]).tolist()
