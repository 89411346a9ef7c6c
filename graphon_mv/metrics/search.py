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

_COARSE_SIZE = 24
_RESTARTS = 48
_STEPS = 20
_SHARPNESS = np.geomspace(0.5, 4, 100).tolist()
_MOST_ANNEALED = 1024**2


class Summit(NamedTuple):
    """Where a climb ended, and the best coupling on its way with fewer than m + n pieces."""

    overlap: float
    coupling: Array
    corner: Array


def good_couplings(a: StepGraphon, b: StepGraphon) -> list[Array]:
    """Couplings with a large overlap. Restarts are many, but on summaries of a few blocks."""
    if min(a.size, b.size) == 1:
        return [np.outer(a.widths, b.widths)]
    (small_a, shares_a), (small_b, shares_b) = _summary(a), _summary(b)
    summits = _restarts(small_a, small_b)
    if max(a.size, b.size) > _COARSE_SIZE:
        lifted = shares_a.T @ torch.from_numpy(summits[0].coupling) @ shares_b
        by_profile = optimal_transport(a.widths, b.widths, profile_costs(a, b))[0]
        summits = [_climb(a, b, lifted.numpy()), _climb(a, b, by_profile)]
    if a.size * b.size <= _MOST_ANNEALED:
        summits.append(_climb(a, b, _annealed(a, b)))
    return [coupling for summit in summits for coupling in (summit.coupling, summit.corner)]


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


def _restarts(a: StepGraphon, b: StepGraphon) -> list[Summit]:
    """The distinct summits, best first, reached from ever more disturbed matches of profiles."""
    costs, generator = profile_costs(a, b), np.random.default_rng(0)
    independent, spread = np.outer(a.widths, b.widths), costs.std() + 1e-12
    summits, tried = [_climb(a, b, independent)], set()
    for level in np.append(0, np.geomspace(0.1, 30, _RESTARTS)):
        noisy = costs + level * spread * generator.normal(size=costs.shape)
        start = optimal_transport(a.widths, b.widths, noisy)[0]
        if (support := (start > 0).tobytes()) not in tried:
            tried.add(support)
            summits.append(_climb(a, b, start))
    distinct = {round(summit.overlap, 12): summit for summit in summits}
    return [distinct[overlap] for overlap in sorted(distinct, reverse=True)[:6]]


def _annealed(a: StepGraphon, b: StepGraphon) -> Array:
    """Graduated assignment: π ∝ exp(β·AπB) for a rising β, which finds a noisy copy."""
    left, right = (torch.from_numpy(side.values - side.mean()).float() for side in (a, b))
    p, q = torch.tensor(a.widths).float(), torch.tensor(b.widths).float()
    scores = torch.from_numpy(np.random.default_rng(0).normal(size=(a.size, b.size))).float()
    for sharpness in _SHARPNESS:
        scores -= (scores @ q)[:, None]
        scores -= p @ scores
        scores *= sharpness / (scores.square().mean().sqrt() + 1e-18)
        soft = (scores - scores.amax(dim=1, keepdim=True)).clamp_(min=-30).exp_()
        rows = p
        for _ in range(6):  # Sinkhorn's scaling, towards the right marginals.
            columns = q / (rows @ soft)
            rows = p / (soft @ columns)
        scores = left @ soft.mul_(columns).mul_(rows[:, None]) @ right
    return optimal_transport(a.widths, b.widths, -scores.double().nan_to_num(0, 0, 0).numpy())[0]


def _climb(a: StepGraphon, b: StepGraphon, coupling: Array) -> Summit:
    left, right = torch.tensor(a.values), torch.tensor(b.values)

    def field(weights: Array) -> Array:
        return (left @ torch.from_numpy(weights) @ right).numpy()

    slope = field(coupling)
    overlap, best = _dot(slope, coupling), (-np.inf, coupling)
    first_gain = 0.0
    # Large graphons get fewer steps: their late steps cost the most, and only fit noise.
    for _ in range(int(np.clip(_STEPS * 256 / np.sqrt(a.size * b.size), 3, _STEPS))):
        corner = optimal_transport(a.widths, b.widths, -slope)[0]
        corner_slope = field(corner)
        across, far = _dot(slope, corner), _dot(corner_slope, corner)
        best = max(best, (far, corner), key=lambda entry: entry[0])
        # On the way to the corner, the overlap gains 2·rise·s + bend·s².
        rise, bend = across - overlap, far - 2 * across + overlap
        step = 1 if bend >= -rise else max(-rise / bend, 0) if bend < 0 else 0
        gain = 2 * rise * step + bend * step**2
        coupling = (1 - step) * coupling + step * corner
        slope, overlap = (1 - step) * slope + step * corner_slope, overlap + gain
        first_gain = first_gain or gain
        if gain <= max(1e-3 * first_gain, 1e-15):
            break
    return Summit(overlap, coupling, best[1])


def _summary(kernel: StepGraphon) -> tuple[StepGraphon, Tensor]:
    """Averages over groups of similar blocks, and each block's share of each group."""
    group = clusters(kernel, _COARSE_SIZE)
    widths = np.bincount(group, kernel.widths)
    members = group == np.arange(len(widths))[:, None]
    shares = torch.from_numpy(members * kernel.widths / widths[:, None])
    means = shares @ torch.tensor(kernel.values) @ shares.T
    return StepGraphon((means + means.T) / 2, widths), shares


def _dot(first: Array, second: Array) -> float:
    return float(np.einsum("ij,ij->", first, second))
