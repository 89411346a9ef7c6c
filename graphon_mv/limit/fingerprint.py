"""Values of a problem's functions on fixed inputs, by which a result is matched with it."""

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField


def fingerprint(field: MeanField, horizon: float) -> Array:
    """The horizon, then F, its partials and σ on fixed inputs: lambdas all print alike."""
    lo, hi = field.problem.box
    shares = torch.from_numpy(np.random.default_rng(0).uniform(0.1, 0.9, field.cells.count))
    gamma = lo + (hi - lo) * shares
    with torch.no_grad():
        moments = torch.stack([feature(gamma) for feature in field.features])
        value = field.values({"": field.drift.potential}, lambda feature: feature(gamma))[""]
        marks = [value, field.partials(moments).square().mean()]
        marks += [field.sigma(share * horizon, gamma).mean() for share in np.linspace(0, 1, 9)]
    return np.array([horizon, *map(float, marks)])
