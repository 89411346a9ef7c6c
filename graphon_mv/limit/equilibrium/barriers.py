"""How long a cell's law takes to relax, and whether a barrier keeps it from rest."""

import numpy as np
import torch
from scipy.integrate import cumulative_trapezoid
from torch import Tensor

from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily

#: A barrier is a rise of the potential by this many times D on both sides, so that crossing it
#: takes about e⁷ ≈ 1000 times as long as settling in a well.
_HIGH = 7


def log_relaxation_time(family: GibbsFamily, law: Gibbs) -> float:
    """The logarithm of T = ∫ P(1 - P)/(D·p) dx in the slowest cell, where P is the integral of p.

    T is the sum of 1/rate over the modes of the cell's generator (Kemeny's constant): the mean time
    from any point to one drawn from p. Across a barrier it is 1/(the slowest rate). Every term is
    positive and is summed as a logarithm, so no height of a barrier loses digits.
    """
    log_p = family.log_density(law, family.nodes)
    masses = log_p + family.weights.log()
    below, above = masses.logcumsumexp(1)[:, :-1], masses.flip(1).logcumsumexp(1).flip(1)[:, 1:]
    # ∫dx/p between two nodes, for log p linear there. That holds on slopes of any steepness.
    fall = log_p.diff().abs_().clamp_(min=1e-12)
    resistance = (family.nodes.diff() * -(-fall).expm1() / fall / family.diffusion).log_()
    resistance -= torch.minimum(log_p[:, 1:], log_p[:, :-1])
    return float((below + above + resistance).logsumexp(1).max())


def barrier_tops(family: GibbsFamily, law: Gibbs) -> list[tuple[int, float]]:
    """The class and the place of every barrier between two wells."""
    if not family.classes.field.entrywise:
        return []
    from scipy.signal import find_peaks  # It takes a third of the time of the first import.

    potentials = -family.log_density(law, family.nodes).numpy()
    return [
        (row, float(family.nodes[top]))
        for row, potential in enumerate(potentials)
        for top in find_peaks(potential, prominence=_HIGH)[0]
    ]


def split_at_barriers(
    family: GibbsFamily, law: Gibbs, values: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Atoms as noise leaves them: one that is near the top of a barrier falls down both sides.

    The chance to fall to the right grows along the barrier in proportion to ∫dx/p.
    """
    if not (tops := barrier_tops(family, law)):
        return values, weights
    nodes, potentials = family.nodes.numpy(), -family.log_density(law, family.nodes).numpy()
    left, right, chance = values.numpy().copy(), values.numpy().copy(), np.zeros(values.shape)
    for row, top in tops:
        heights = potentials[row] - np.interp(top, nodes, potentials[row])
        feet = nodes[heights <= -_HIGH]
        a, b = feet[feet < top].max(), feet[feet > top].min()
        on_it, near = (a <= nodes) & (nodes <= b), (a < left[row]) & (left[row] < b)
        totals = cumulative_trapezoid(np.exp(heights[on_it]), nodes[on_it], initial=0)
        chance[row, near] = np.interp(left[row, near], nodes[on_it], totals / totals[-1])
        left[row, near], right[row, near] = a, b
    shares = torch.from_numpy(np.hstack([1 - chance, chance]))
    return torch.from_numpy(np.hstack([left, right])), shares * weights.tile(2)


def mass_to_cross(
    tops: list[tuple[int, float]], before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor]
) -> float:
    """The most probability that must cross one of ``tops`` between two laws of weighted atoms."""

    def below(law: tuple[Tensor, Tensor], row: int, top: float) -> float:
        values, weights = law
        return float(weights[row] @ (top - values.expand_as(weights)[row]).sign()) / 2

    return float(np.max([abs(below(after, *top) - below(before, *top)) for top in tops], initial=0))
