"""The default step of a study of widths, from a pilot run without noise."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.nn.network import Start
from graphon_mv.nn.results import Observers
from graphon_mv.nn.train import read_method, run

#: The fewest steps, and the most: the widest network takes many times more.
_FEWEST, _MOST = 8, 4096
#: A step's noise covers at most this share of a box, and halving the step moves the pilot's loss
#: by at most this share of its range. Larger errors would not be of first order in τ.
_NOISE_SHARE, _LOSS_SHARE = 1 / 16, 0.02


def longest_step(start: Start, times: Array) -> float:
    """τ for the narrowest network. It divides ``times`` that are simple fractions of the last."""
    horizon = float(times[-1])
    count = math.lcm(*(Fraction(t / horizon).limit_denominator(1024).denominator for t in times))
    count = count if count <= 256 else 1
    noise = max((k.sigma / np.ptp(k.box) for k in start.edges.values()), default=0)
    while count < max(_FEWEST, horizon * (noise / _NOISE_SHARE) ** 2 / 1.001):
        count *= 2
    quiet = {name: kernel.replace(sigma=0, spread=0) for name, kernel in start.edges.items()}
    pilot = replace(start, trained=start.trained | quiet)
    # These are iterates of every pilot, so the losses differ only by the step's error.
    examined = np.unique(np.linspace(0, count, _FEWEST + 1).round()) * (horizon / count)
    coarse = _losses(pilot, examined, horizon / count)
    while True:
        fine = _losses(pilot, examined, horizon / count / 2)
        if np.abs(coarse - fine).max() <= _LOSS_SHARE * np.ptp(fine):
            return horizon / count
        if count >= _MOST:
            raise ValueError(
                f"Even {count:,} steps do not follow the gradient flow up to t = {horizon:g}. "
                "Ask for earlier times, lower the rates, or pass step= as a function of n."
            )
        coarse, count = fine, 2 * count


def _losses(start: Start, times: Array, tau: float) -> Array:
    method, observers = read_method(start.network, times, tau), Observers(start.network, None)
    with suppress(UndefinedError):
        rng = np.random.default_rng(0)
        losses = run(start, times, method, 1, lambda p, data, _: observers(p, data), rng)["loss"]
        return np.where(np.isfinite(losses[0]), losses[0], np.nan)
    return np.full(len(times), np.nan)
