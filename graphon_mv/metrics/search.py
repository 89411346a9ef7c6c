"""The search for good couplings. Any coupling gives an upper bound, so nothing here is a proof.

Under a coupling π, ‖A - B‖₂² = ‖A‖₂² + ‖B‖₂² - 2⟨AπB, π⟩. The search raises the last term, the
*overlap*, by Frank-Wolfe steps from several starts.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.ordering import clusters
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.metrics.alignment import optimal_transport
from graphon_mv.metrics.lower_bounds import profile_costs

#: Up to this many equal blocks, every permutation is tried.
PERMUTED_SIZE = 7

# These trade time against the tightness of the upper bound. None affects its validity.
#: Restarts run on block averages with this many blocks.
_COARSE_SIZE = 24
_RESTARTS = 48
#: The most Frank-Wolfe iterations from one start.
_ITERATIONS = 20
#: The schedule of β in graduated assignment, and the most pairs of blocks for which it runs.
_INVERSE_TEMPERATURES = np.geomspace(0.5, 4, 100).tolist()
_MOST_ANNEALED = 1024**2


class LocalMaximum(NamedTuple):
    """Where Frank-Wolfe ended, and the best vertex of the transport polytope that it met.

    A vertex has fewer than m + n pieces, so its cut norm is affordable.
    """

    overlap: float
    coupling: Array
    vertex: Array


def good_couplings(a: StepGraphon, b: StepGraphon) -> list[Array]:
    """Couplings with a large overlap. Restarts are many, but on averages over a few blocks."""
    if min(a.size, b.size) == 1:
        return [np.outer(a.widths, b.widths)]
    (small_a, shares_a), (small_b, shares_b) = _coarsened(a), _coarsened(b)
    maxima = _restarts(small_a, small_b)
    if max(a.size, b.size) > _COARSE_SIZE:
        lifted = shares_a.T @ torch.from_numpy(maxima[0].coupling) @ shares_b
        by_profile = optimal_transport(a.widths, b.widths, profile_costs(a, b))[0]
        maxima = [_frank_wolfe(a, b, lifted.numpy()), _frank_wolfe(a, b, by_profile)]
    if a.size * b.size <= _MOST_ANNEALED:
        maxima.append(_frank_wolfe(a, b, _graduated_assignment(a, b)))
    return [coupling for maximum in maxima for coupling in (maximum.coupling, maximum.vertex)]


def best_permutations(a: StepGraphon, b: StepGraphon) -> list[Array]:
    """For two small matrices of one size, the best permutations in the cut norm and in L²."""
    size = a.size
    if not (size == b.size <= PERMUTED_SIZE and a.has_equal_blocks and b.has_equal_blocks):
        return []
    orders = np.array(list(permutations(range(size))))
    gaps = a.values - b.values[orders[:, :, None], orders[:, None, :]]
    sums = (np.arange(2**size)[:, None] >> np.arange(size) & 1).astype(float) @ gaps
    cuts = (np.abs(sums).sum(axis=2) + np.abs(sums.sum(axis=2))).max(axis=1)
    best = cuts.argmin(), (gaps**2).sum(axis=(1, 2)).argmin()
    return [np.eye(size)[orders[k]] / size for k in best]


def _restarts(a: StepGraphon, b: StepGraphon) -> list[LocalMaximum]:
    """The best distinct maxima, from matchings of the rows' laws with ever more noise added."""
    costs, generator = profile_costs(a, b), np.random.default_rng(0)
    independent, spread = np.outer(a.widths, b.widths), costs.std() + 1e-12
    maxima, tried = [_frank_wolfe(a, b, independent)], set()
    for level in np.append(0, np.geomspace(0.1, 30, _RESTARTS)):
        noisy = costs + level * spread * generator.normal(size=costs.shape)
        start = optimal_transport(a.widths, b.widths, noisy)[0]
        if (support := (start > 0).tobytes()) not in tried:
            tried.add(support)
            maxima.append(_frank_wolfe(a, b, start))
    distinct = {round(maximum.overlap, 12): maximum for maximum in maxima}
    return [distinct[overlap] for overlap in sorted(distinct, reverse=True)[:6]]


def _graduated_assignment(a: StepGraphon, b: StepGraphon) -> Array:
    """Graduated assignment: π ∝ exp(β·AπB) for a rising β, which finds a noisy copy."""
    left, right = (torch.from_numpy(side.values - side.mean()).float() for side in (a, b))
    p, q = torch.tensor(a.widths).float(), torch.tensor(b.widths).float()
    scores = torch.from_numpy(np.random.default_rng(0).normal(size=(a.size, b.size))).float()
    for beta in _INVERSE_TEMPERATURES:
        scores -= (scores @ q)[:, None]
        scores -= p @ scores
        scores *= beta / (scores.square().mean().sqrt() + 1e-18)
        soft = (scores - scores.amax(dim=1, keepdim=True)).clamp_(min=-30).exp_()
        rows = p
        for _ in range(6):  # Sinkhorn's scaling, towards the right marginals.
            columns = q / (rows @ soft)
            rows = p / (soft @ columns)
        scores = left @ soft.mul_(columns).mul_(rows[:, None]) @ right
    return optimal_transport(a.widths, b.widths, -scores.double().nan_to_num(0, 0, 0).numpy())[0]


def _frank_wolfe(a: StepGraphon, b: StepGraphon, coupling: Array) -> LocalMaximum:
    left, right = torch.tensor(a.values), torch.tensor(b.values)

    def gradient_at(weights: Array) -> Array:
        return (left @ torch.from_numpy(weights) @ right).numpy()

    gradient = gradient_at(coupling)
    overlap, best = _dot(gradient, coupling), (-np.inf, coupling)
    first_gain = 0.0
    # Large graphons get fewer iterations: late ones cost the most, and only fit noise.
    for _ in range(int(np.clip(_ITERATIONS * 256 / np.sqrt(a.size * b.size), 3, _ITERATIONS))):
        vertex = optimal_transport(a.widths, b.widths, -gradient)[0]
        vertex_gradient = gradient_at(vertex)
        across, far = _dot(gradient, vertex), _dot(vertex_gradient, vertex)
        best = max(best, (far, vertex), key=lambda entry: entry[0])
        # Exact line search: a share s of the way to the vertex gains 2·linear·s + quadratic·s².
        linear, quadratic = across - overlap, far - 2 * across + overlap
        step = 1 if quadratic >= -linear else max(-linear / quadratic, 0) if quadratic < 0 else 0
        gain = 2 * linear * step + quadratic * step**2
        coupling = (1 - step) * coupling + step * vertex
        gradient, overlap = (1 - step) * gradient + step * vertex_gradient, overlap + gain
        first_gain = first_gain or gain
        if gain <= max(1e-3 * first_gain, 1e-15):
            break
    return LocalMaximum(overlap, coupling, best[1])


def _coarsened(kernel: StepGraphon) -> tuple[StepGraphon, Tensor]:
    """Averages over groups of similar blocks, and each block's share of each group."""
    group = clusters(kernel, _COARSE_SIZE)
    widths = np.bincount(group, kernel.widths)
    members = group == np.arange(len(widths))[:, None]
    shares = torch.from_numpy(members * kernel.widths / widths[:, None])
    means = shares @ torch.tensor(kernel.values) @ shares.T
    return StepGraphon((means + means.T) / 2, widths), shares


def _dot(first: Array, second: Array) -> float:
    return float(np.einsum("ij,ij->", first, second))
