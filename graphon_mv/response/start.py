"""The start as the adjoint meets it: u(0, ·) at its atoms, and those atoms as parameters move."""

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.functions import FunctionGraphon, evaluate_followed
from graphon_mv.graphons.laws import Bernoulli, Dirac, Law, Quantile
from graphon_mv.graphons.step import StepGraphon, block_of
from graphon_mv.limit.deterministic.quadrature import PANEL_NODES, adaptive_rule
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.mean_field import MeanField

#: A `Quantile` gets at least this many atoms for each mode, as in the engine.
_ATOMS_PER_MODE = 2


def at_atoms(
    rows: Tensor, basis: Basis, box: tuple[float, float], x: Tensor, order: int = 0
) -> Tensor:
    """u or its derivative of some ``order`` at ``x``, (cells, atoms), for rows (..., cells, k)."""
    radius = (box[1] - box[0]) / 2
    z = ((x.detach() - box[0]) / radius - 1).clamp(-1, 1)
    functions = basis.slopes_at(z.flatten(), order).view(-1, *z.shape) / radius**order
    return torch.einsum("...ck,kca->...ca", rows[..., :-2], functions)


def followed_atoms(field: MeanField, modes: int, accuracy: float) -> tuple[Tensor, Tensor]:
    """Values and weights of the start at the labels of the cells, which autograd follows."""
    law, (x, y) = field.problem.initial, field.cells.labels
    if isinstance(law, Quantile):
        levels, weights = adaptive_rule(
            lambda u: law.quantiles(u, x, y),
            len(x),
            -(-_ATOMS_PER_MODE * modes // PANEL_NODES),
            accuracy * field.problem.width,
            "Quantile's function",
        )
        labels = x[:, None], y[:, None]
        values = evaluate_followed("Quantile's function", law.function, levels, *labels)
        return values, torch.from_numpy(weights)
    if (graphon := graphon_of(law)) is None:
        atoms = field.start.atoms(1)
        return torch.tensor(atoms[0]), torch.tensor(atoms[1])
    means = _values(graphon, x, y)[:, None]
    if isinstance(law, Bernoulli):
        return means.new_tensor([0, 1]).expand(len(x), 2), torch.cat([1 - means, means], dim=1)
    return means, torch.ones_like(means)


def graphon_of(law: Law) -> StepGraphon | FunctionGraphon | None:
    """The graphon that a law was made from, if any."""
    law = law.mean if isinstance(law, Bernoulli) else law
    return law.graphon if isinstance(law, Dirac) else None


def _values(graphon: StepGraphon | FunctionGraphon, x: Array, y: Array) -> Tensor:
    if isinstance(graphon, FunctionGraphon):
        return evaluate_followed(graphon.name, graphon.function, x, y)
    return graphon.tensors()[0][block_of(graphon.widths, x), block_of(graphon.widths, y)]
