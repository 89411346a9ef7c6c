"""Theorems that bound the distances from below, whatever the relabelling."""

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.metrics.alignment import optimal_transport
from graphon_mv.metrics.cut_norm import cut_bracket

#: Taken off a difference of sums of order 1, so that rounding cannot make it a false bound.
_CANCELLATION = 1e-13
#: A row's law is summarised by this many quantile bins. Fewer would weaken the bound, not break it.
_PROFILE_BINS = 256


def degree_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ□ ≥ ∫(d_A - d_B)⁺ and ∫(d_B - d_A)⁺ for sorted degrees: take T to be all labels."""
    gaps, lengths = _quantile_gaps(a.degrees(), a.widths, b.degrees(), b.widths)
    return float(np.abs(gaps) @ lengths + abs(gaps @ lengths)) / 2


def norm_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ□ ≥ ‖A - c‖□ - ‖B - c‖□ for a constant c, here B's mean, and likewise for B."""
    bounds = []
    for far, near in (a, b), (b, a):
        level = near.mean()
        reach = cut_bracket(far.values - level, far.widths, tight=False).lower
        bounds.append(reach - cut_bracket(near.values - level, near.widths).upper)
    return max(bounds)


def counting_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ□ ≥ |t(F, A) - t(F, B)| / e(F) for values in [0, 1], here for cycles F.

    The pair is first mapped onto [0, 1], both ways round, which only scales δ□.
    """
    low, high = min(a.values.min(), b.values.min()), max(a.values.max(), b.values.max())
    lengths, bound = np.arange(3, 7), 0.0
    for origin, unit in (low, high - low), (high, low - high):
        spectra = [_spectrum((side.values - origin) / (unit or 1), side.widths) for side in (a, b)]
        first, second = ((spectrum[:, None] ** lengths).sum(axis=0) for spectrum in spectra)
        bound = max(bound, (np.abs(first - second) / lengths).max())
    return float(bound * (high - low))


def value_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ₂ ≥ the Wasserstein-2 distance between the laws of A(U, V) and B(U, V)."""
    gaps, lengths = _quantile_gaps(*_value_law(a), *_value_law(b))
    return _root((gaps**2 * lengths).sum())


def spectral_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ₂ ≥ the ℓ² distance between the sorted spectra, padded with zeros (Hoffman-Wielandt)."""
    first = np.sort(np.pad(_spectrum(a.values, a.widths), (0, b.size)))
    second = np.sort(np.pad(_spectrum(b.values, b.widths), (0, a.size)))
    return float(np.linalg.norm(first - second))


def profile_bound(a: StepGraphon, b: StepGraphon) -> float:
    """δ₂² ≥ the least cost of transporting A's blocks to B's, with `profile_costs` (Mémoli)."""
    costs = profile_costs(a, b)
    _, prices = optimal_transport(a.widths, b.widths, costs)
    # This is the value of a feasible dual, so it holds however well the transport was solved.
    return _root(prices @ a.widths + (costs - prices[:, None]).min(axis=0) @ b.widths)


def profile_costs(a: StepGraphon, b: StepGraphon) -> Array:
    """For each pair of rows, a lower bound on W₂² between the laws of their values."""
    return (torch.cdist(_profiles(a), _profiles(b)) ** 2).numpy() / _PROFILE_BINS


def _profiles(kernel: StepGraphon) -> torch.Tensor:
    """Each row's quantile function, averaged over equal bins."""
    levels = np.linspace(0, 1, _PROFILE_BINS + 1)
    integrals = np.empty((kernel.size, len(levels)))
    for row, integral in zip(kernel.values, integrals, strict=True):
        order = np.argsort(row)
        widths = np.append(0, kernel.widths[order])
        integral[:] = np.interp(
            levels, widths.cumsum(), (np.append(0, row[order]) * widths).cumsum()
        )
    return torch.from_numpy(np.diff(integrals) * _PROFILE_BINS)


def _value_law(kernel: StepGraphon) -> tuple[Array, Array]:
    cells = Cells(kernel.widths)
    return cells.pack(kernel.values), cells.areas


def _quantile_gaps(x: Array, p: Array, y: Array, q: Array) -> tuple[Array, Array]:
    """The difference of the quantile functions of two discrete laws, as values and lengths."""
    i, j = np.argsort(x), np.argsort(y)
    first, second = p[i].cumsum()[:-1], q[j].cumsum()[:-1]
    levels = np.sort(np.concatenate([[0], first, second, [1]]), kind="stable")
    middles = (levels[:-1] + levels[1:]) / 2
    gaps = x[i][first.searchsorted(middles)] - y[j][second.searchsorted(middles)]
    return gaps, np.diff(levels)


def _spectrum(values: Array, widths: Array) -> Array:
    roots = np.sqrt(widths)
    return torch.linalg.eigvalsh(torch.from_numpy(values * roots * roots[:, None])).numpy()


def _root(square: float) -> float:
    return max(float(square) - _CANCELLATION, 0) ** 0.5
