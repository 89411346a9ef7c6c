"""What is read from weighted atoms at a saved time."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.record import MeanOf

#: The nodes of a stored law are closer than this share of the box: 64 Gauss nodes leave 0.024.
_CLOSE = 0.03


def atom_fields(
    classes: CellClasses, t: float, values: Tensor, weights: Tensor
) -> tuple[MeanOf, dict[str, Tensor]]:
    """The arguments of `Record.add` for weighted atoms: their variance and their mean drift."""
    moments = classes.moments(values, weights)
    drift = classes.drift(classes.forces(t, moments), values)
    return lambda feature: (feature(values) * weights).sum(dim=1), {
        "variance": ((values - moments[0][:, None]).square() * weights).sum(dim=1),
        "drift": (drift * weights).sum(dim=1),
    }


def density_fields_of_atoms(
    classes: CellClasses, t: float, values: Tensor, weights: Tensor, bins: int
) -> tuple[MeanOf, dict[str, Tensor]]:
    """The same with all the fields of a density, for the atoms that a run starts from."""
    problem = classes.problem
    mean_of, fields = atom_fields(classes, t, values, weights)
    fields["log_density"] = torch.full_like(fields["variance"], math.inf)
    for side, wall in zip(("lo", "hi"), problem.box, strict=True):
        fields[f"local_time_{side}"] = zeros = torch.zeros_like(fields["variance"])
        # Atoms that only stand for a law do not tell its density at a wall.
        elsewhere = zeros if classes.field.start.is_atomic else zeros + math.nan
        on_wall = ((values == wall) & (weights > 0)).any(dim=1)
        fields[f"wall_{side}"] = elsewhere.masked_fill(on_wall, math.inf)
    if bins:
        shares = (values - problem.box[0]) / problem.width
        masses = _bin_masses(shares, weights, bins, 0 if classes.field.start.is_atomic else _CLOSE)
        fields["density"] = masses * (bins / problem.width)
    return mean_of, fields


def _bin_masses(shares: Tensor, weights: Tensor, bins: int, close: float) -> Tensor:
    """The mass in equal bins. Atoms this ``close`` stand for a density, and fill the gap."""
    places, order = shares.sort(dim=1)
    totals = weights.gather(1, order).cumsum(dim=1)
    gaps = torch.nn.functional.pad(places.diff(dim=1), (1, 1))
    reach = torch.where(gaps < close, gaps / 2, 0)
    knots = torch.stack([places - reach[:, :-1], places + reach[:, 1:]], dim=2).flatten(1)
    below = torch.stack([totals - weights.gather(1, order), totals], dim=2).flatten(1)
    # An atom on an edge belongs to the bin on its right, but for one on the upper wall.
    edges = np.append(np.arange(bins) / bins - 1e-14, 2)
    rows = zip(knots.numpy(), below.numpy(), strict=True)
    return torch.from_numpy(np.diff([np.interp(edges, *row) for row in rows])).clamp_(min=0)
