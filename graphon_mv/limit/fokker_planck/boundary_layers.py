"""How thin the layers of a density get, and which are beyond polynomials."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, TooLittleNoiseError
from graphon_mv.limit.deterministic.cell_classes import CellClasses, Forces
from graphon_mv.limit.fokker_planck.legendre import Basis

#: The finer run needs 1.6 times as many, which is the largest basis.
MOST_FIRST_MODES = 400


def too_little_noise(evidence: str, way_out: str = "solve_limit") -> TooLittleNoiseError:
    """The refusal of a density that is too sharp for polynomials."""
    return TooLittleNoiseError(
        f"sigma is too small beside the drift for solve_fokker_planck: {evidence}.",
        f"Use {way_out}.",
    )


def peclet_limit(classes: CellClasses) -> float:
    """The largest Péclet number |b|/D to attempt, which keeps a run to about a minute.

    The work grows like its square times the number of classes.
    """
    return min(max(60_000 / math.sqrt(classes.count), 1000), 12_000)


def refuse_thin_layers(
    classes: CellClasses, speed: float, diffusion: float, t: float, end: float
) -> None:
    """Refuse a drift that has the time, from t on, to press the density into too thin a layer.

    ``speed`` is |b| and ``diffusion`` is D, on the box [-1, 1].
    """
    limit = peclet_limit(classes)
    if speed * min(speed * (end - t), 1) > limit * diffusion:
        peclet = speed / diffusion if diffusion else math.inf
        raise too_little_noise(
            f"the Péclet number |drift|·(hi - lo)/σ² is about {peclet:.3g} at t = {t:.3g}, and the "
            f"limit at resolution={classes.cells.size} is {limit:.0f}"
        )


def speed_of(classes: CellClasses, forces: Forces, values: Tensor, weights: Tensor) -> float:
    """The largest mean |b| of a class's weighted atoms, on the box [-1, 1]."""
    speed = float((classes.drift(forces, values).abs() * weights).sum(dim=1).max())
    if not math.isfinite(speed):
        raise classes.field.drift.undefined(forces.time)
    return 2 * speed / classes.problem.width


def squeeze_of(classes: CellClasses, forces: Forces) -> float:
    """Half the range of b across the box [-1, 1], in the class where that is largest."""
    if not classes.field.drift.depends_on_entry:
        return 0.0
    drifts = classes.drift(forces, torch.from_numpy(np.linspace(*classes.problem.box, 9)))
    return float((drifts.amax(dim=1) - drifts.amin(dim=1)).max()) / classes.problem.width


def presses_on_wall(classes: CellClasses, forces: Forces) -> Tensor:
    """A column that says in which classes the drift points out of the box at a wall."""
    drift = classes.drift(forces, forces.moments.new_tensor(classes.problem.box))
    return (drift[:, :1] < 0) | (drift[:, -1:] > 0)


def modes_to_leave_walls(
    classes: CellClasses,
    values: Tensor,
    weights: Tensor,
    diffusion: float,
    delays: Array,
    tolerance: float,
) -> float:
    """The modes that see atoms leave a wall within ``delays``.

    With fewer, all runs would miss it and agree. N modes resolve about 2/N² next to a wall.
    """
    lo, hi = classes.problem.box
    for delay in delays[diffusion * delays < 1e-4]:
        spread = math.sqrt(diffusion * delay)
        near = torch.minimum(values - lo, hi - values) < spread * (hi - lo)
        on_walls = (near * weights).sum(dim=1)
        moved = spread / math.sqrt(math.pi) * float(classes.norm_from_squares(on_walls.square()))
        if moved <= 0.9 * tolerance:
            continue
        if (modes := math.sqrt(2 / spread)) > MOST_FIRST_MODES:
            raise EngineLimitError(
                f"times holds {delay:g}, too early to resolve how the start leaves a wall.",
                f"Drop it, set tolerance above {1.2 * moved * (hi - lo):.1e}, or use solve_limit.",
            )
        return modes
    return 0


def without_ringing(basis: Basis, z: Tensor, weights: Tensor, fades: Tensor | bool) -> Tensor:
    """`Basis.project`, with the high modes of atoms far from the walls faded out.

    The cut-off series of an atom rings all the way to the walls, which then push on it. That
    spoils a small variance. The filter leaves the low moments as they are. Where
    ``fades``, a column, holds, all atoms off the walls are faded.
    """
    ends = z.new_tensor(basis.elements)
    local = (2 * z[..., None] - ends.sum(dim=1)) / (ends[:, 1] - ends[:, 0])
    # The filtered atom covers about 40 wavelengths of the highest mode.
    is_far = (local.abs().clamp(max=1).acos() * z.new_tensor(basis.counts) > 40).any(dim=-1)
    is_far |= (z.abs() < 1) & fades
    fading = basis.fading(9)  # 1 to rounding at degree 0, and 10⁻⁵ at the last.
    return basis.project(z, weights * is_far) * fading + basis.project(z, weights * ~is_far)
