"""How thin the layers of a density get, and which are beyond polynomials."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import non_finite

_MOST_FIRST_MODES = 400


def too_little_noise(evidence: str) -> TooLittleNoiseError:
    """The refusal of a density that is too sharp for polynomials."""
    return TooLittleNoiseError(
        f"sigma is too small beside the drift for solve_fokker_planck: {evidence}.",
        "Use simulate_limit, or gradient_flow for sigma=0.",
    )


def scales(classes: CellClasses, values: Tensor, weights: Tensor) -> tuple[float, float]:
    """The largest mean |b| and the smallest D, for weighted atoms at t = 0, on the box [-1, 1]."""
    moments, radius = classes.moments(values, weights), classes.problem.width / 2
    drift = classes.field.drift(classes.partials(moments), values)
    speed = float((drift.abs() * weights).sum(dim=1).max())
    if not math.isfinite(speed):
        raise non_finite(0)
    return speed / radius, float(classes.sigma(0, moments[0]).min() / radius) ** 2 / 2


def peclet_limit(classes: CellClasses) -> float:
    """The largest |b|/D to attempt. The work grows like its square times the number of classes."""
    return min(max(60_000 / math.sqrt(classes.count), 1000), 12_000)


def refuse_thin_layers(
    classes: CellClasses, speed: float, diffusion: float, t: float, end: float
) -> None:
    """Refuse a drift that has the time, from t on, to press the density into too thin a layer."""
    limit = peclet_limit(classes)
    if speed * min(speed * (end - t), 1) > limit * diffusion:
        peclet = speed / diffusion if diffusion else math.inf
        raise too_little_noise(
            f"|drift|·(hi - lo)/σ² is about {peclet:.3g} at t = {t:.3g}, and the limit at "
            f"resolution={classes.cells.size} is {limit:.0f}"
        )


def modes_to_leave_walls(classes: CellClasses, times: Array, tolerance: float) -> float:
    """The modes that see atoms leave a wall. With fewer, all runs would miss it and agree."""
    values, weights = classes.atoms(16, 1e-3)
    lo, hi = classes.problem.box
    distance = torch.minimum(values - lo, hi - values) / (hi - lo)
    spreads = np.sqrt(scales(classes, values, weights)[1] * times)
    for t, spread in zip(times[spreads < 0.01], spreads, strict=False):
        on_walls = ((distance < spread) * weights).sum(dim=1)
        moved = spread / math.sqrt(math.pi) * classes.norm_from_squares(on_walls.square())
        if moved <= 0.9 * tolerance:
            continue
        if (modes := math.sqrt(2 / spread)) > _MOST_FIRST_MODES:
            raise ValueError(
                f"times holds {t:g}, too early to resolve how the start leaves a wall. Drop it, "
                f"use a tolerance above {1.2 * moved * (hi - lo):.1e}, or use simulate_limit."
            )
        return modes
    return 0
